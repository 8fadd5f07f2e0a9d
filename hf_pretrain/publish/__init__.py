"""What a run shows to others: its curves, its model card and its repo on the Hub."""
