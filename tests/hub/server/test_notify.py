import threading

from gpu_spawner.hub.server.notifications import Message, post
from tests.support.mail import Mail, mail_server, silent_server
from tests.support.waiting import eventually

# More than any pool of threads has by default.
MANY = 40


def test_a_channel_that_hangs_holds_up_neither_another_nor_the_exit():
    message = Message("Your server has started", "Zoë's server <b>")
    with silent_server() as silent, mail_server() as mailbox:
        before = set(threading.enumerate())
        for _ in range(MANY):
            post(f"json://{silent}/?rto=600", message, "zoe")
        post(f"{mailbox.url}&to=zoe@example.org", message, "zoe")

        assert eventually(lambda: mailbox.received) == [
            Mail(["zoe@example.org"], message.title, message.body)
        ]
        hanging = set(threading.enumerate()) - before
        assert len(hanging) >= MANY
        assert all(thread.daemon for thread in hanging)
