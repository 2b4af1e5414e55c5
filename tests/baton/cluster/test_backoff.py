from baton.cluster.backoff import Backoff


def test_the_delay_doubles_up_to_half_a_minute_and_can_begin_afresh():
    backoff = Backoff()
    assert [backoff.delay(afresh=False) for _ in range(9)] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert [backoff.delay(afresh=True), backoff.delay(afresh=False)] == [0.25, 0.5]
