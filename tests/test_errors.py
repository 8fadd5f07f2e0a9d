from hf_pretrain.errors import first_few


def test_a_shortened_list_says_how_many_it_leaves_out():
    assert [first_few("abcde"[:count]) for count in (1, 3, 5)] == ["a", "a, b, c", "a, b, c and 2 more"]
