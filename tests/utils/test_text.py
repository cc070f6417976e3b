from megatron_pp.utils.text import counted, first_few


def test_only_a_count_of_one_takes_the_singular():
    assert [counted(number, "step") for number in (0, 1, 1000)] == ["0 steps", "1 step", "1,000 steps"]
    assert [counted(number, "process", "processes") for number in (1, 2)] == ["1 process", "2 processes"]


def test_a_long_list_is_cut_and_says_how_much_is_left():
    assert first_few(list("abc")) == "a, b, c"
    assert first_few(list("abcde")) == "a, b, c and 2 more"
