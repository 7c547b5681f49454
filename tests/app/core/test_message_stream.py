"""Transfer of pickled messages over a socket pair."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import numpy as np
import pytest

from app.core.message_stream import receive_message, send_message


@pytest.mark.parametrize("order", ["C", "F"])
def test_message_larger_than_socket_buffer_is_received_unchanged(order):
    sender, receiver = Pipe()
    body, matrix = bytes(range(256)) * 10_000, np.arange(300_000.0).reshape(1_000, 300).copy(order)
    with ThreadPoolExecutor(1) as executor:
        send_future = executor.submit(send_message, sender, (body, matrix))
        send_future.add_done_callback(lambda _: sender.close())  # so that a failed send ends the wait
        received_body, received_matrix = receive_message(receiver)
    assert received_body == body
    np.testing.assert_array_equal(received_matrix, matrix)


@pytest.mark.parametrize("byte_count", [0, 1, 10, 1_000])
def test_receive_message_after_sender_exits_mid_message_raises_eof_error(byte_count):
    sender, receiver = Pipe()
    os.write(sender.fileno(), pickle.dumps(bytes(100_000))[:byte_count])
    sender.close()
    with pytest.raises(EOFError):
        receive_message(receiver)


def test_send_message_with_unpicklable_value_writes_nothing():
    sender, receiver = Pipe()
    with pytest.raises(pickle.PicklingError):
        send_message(sender, (bytes(100_000), lambda: None))
    assert not receiver.poll()
