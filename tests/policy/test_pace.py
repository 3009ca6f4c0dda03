from backstay.policy.pace import Pace, expected_s, is_quicker_to_move


def pace(s_per_token, slots=1, prefill_tokens=0, at_s=0, measure="events"):
    return Pace("m", measure, s_per_token, slots, 0, prefill_tokens, at_s)


def test_a_busier_replica_is_expected_to_be_slower_and_an_idler_one_no_quicker():
    assert expected_s(pace(1, slots=8), [[pace(0.25, slots=2)]]) == 1
    assert expected_s(pace(1, slots=1), [[pace(0.25, slots=8)]]) == 0.25
    assert expected_s(pace(1, prefill_tokens=1536), [[pace(0.25)]]) == 1


def test_stale_and_unlike_paces_say_nothing():
    assert expected_s(pace(1, at_s=61), [[pace(0.1)]]) is None
    assert expected_s(pace(1), [[pace(0.1, measure="batches")]]) is None


def test_a_long_prompt_or_an_answer_nearly_done_is_quicker_left_alone():
    def moves(prompt_tokens, max_tokens):
        return is_quicker_to_move(
            10, prompt_tokens=prompt_tokens, made=50, kept=50, max_tokens=max_tokens
        )

    assert moves(2000, None)
    assert not moves(100_000, None)
    assert not moves(2000, 52)
