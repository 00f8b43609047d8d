from confser.threads import offer


def test_a_signal_handler_offers_no_work_in_the_midst_of_an_offer():
    class Interrupted:
        def submit(self, function):
            return [offer(self, function)]

    assert offer(Interrupted(), print) == [None]
