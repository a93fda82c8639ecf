"""Streams a model's answer through ctypes alone: python chat.py libphobos.so MODEL QUESTION"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import CDLL, byref, c_char_p, c_float, c_size_t, c_void_p, string_at

PHOBOS_ROLE_USER = 1


class PhobosError(Exception):
    pass


class Phobos:
    """Calls the header's functions by their names, less the prefix."""

    def __init__(self, path: str) -> None:
        self.library = CDLL(os.path.abspath(path))
        self.library.phobos_error_message.restype = c_char_p

    def call(self, name: str, *arguments: object) -> c_void_p:
        function = self.library[f"phobos_{name}"]
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def check(self, name: str, *arguments: object) -> None:
        if error := self.call(name, *arguments):
            message = self.library.phobos_error_message(error, None).decode()
            self.call("error_free", error)
            raise PhobosError(message)


def text(data: bytes) -> tuple[bytes, c_size_t]:
    return data, c_size_t(len(data))


def answer(phobos: Phobos, path: str, question: str) -> Iterator[str]:
    with ExitStack() as handles:

        def own(kind: str, handle: c_void_p) -> c_void_p:
            handles.callback(phobos.call, f"{kind}_free", handle)
            return handle

        model, session = own("model", c_void_p()), own("session", c_void_p())
        phobos.check("model_load", *text(os.fsencode(path)), None, byref(model))
        phobos.check("session_new", model, byref(session))

        messages = own("messages", phobos.call("messages_new"))
        phobos.check("messages_add", messages, PHOBOS_ROLE_USER, *text(question.encode()))
        options = own("generate_options", phobos.call("generate_options_new"))
        phobos.call("generate_options_set_temperature", options, c_float(0))
        phobos.call("generate_options_set_max_tokens", options, c_size_t(128))
        phobos.check("session_chat", session, messages, options)

        piece, length = c_void_p(), c_size_t()
        while True:
            phobos.check("session_next", session, byref(piece), byref(length))
            if not piece:
                return
            yield string_at(piece, length.value).decode()


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit("usage: chat.py LIBRARY MODEL QUESTION")
    try:
        for piece in answer(Phobos(sys.argv[1]), sys.argv[2], sys.argv[3]):
            print(piece, end="", flush=True)
    except PhobosError as error:
        sys.exit(f"error: {error}")
    print()


if __name__ == "__main__":
    main()
