"""The pre-training of `bart.py` as a plain Accelerate loop, with no Trainer. It takes the same flags.

accelerate launch recipes/accelerate_loop.py --train_file corpus.jsonl --output_dir out
"""

import contextlib
import math

from accelerate import Accelerator
from hf_pretrain.recipes.bart import BartArguments, build

from hf_pretrain import Recipe, ResumableLoop


def main() -> None:
    with Recipe(BartArguments) as recipe:
        args = recipe.args
        model, collator, stream, held_out = build(recipe)
        if not args.trains:
            recipe.evaluate(model, collator, held_out)
            return
        run = recipe.plan_run(model, collator, stream)
        accelerator = Accelerator(
            cpu=args.use_cpu,
            mixed_precision=args.mixed_precision,
            dynamo_backend=args.torch_compile_backend,
            log_with=args.report_to or None,
        )

        # The loop resumes, sets the learning rate, saves between steps, and ends early at a signal.
        with ResumableLoop(accelerator, args, model, collator, stream, run=run) as loop:
            recipe.start_loop(loop)
            for micro_batches in loop:
                for batch in micro_batches:
                    last = batch is micro_batches[-1]
                    with contextlib.nullcontext() if last else accelerator.no_sync(loop.model):
                        accelerator.backward(loop.loss(batch))
                norm = accelerator.clip_grad_norm_(loop.model.parameters(), args.max_grad_norm or math.inf)
                loop.optimizer.step()
                loop.optimizer.zero_grad()

                if loop.every(args.logging_steps):  # Only a logged step makes the host wait for the device.
                    recipe.log(loop, loop.metrics() | {"grad_norm": float(norm)})
                if args.eval_strategy != "no" and loop.every(args.eval_steps):
                    recipe.log(loop, loop.evaluate(held_out))
        recipe.finish_loop(loop, held_out)


if __name__ == "__main__":
    main()
