"""The names of signals, from their numbers and from the words that logs use for them."""

from trainmedic.signal_names import Signal

# As bash prints them in English and in some other languages, and as zsh does.
_DESCRIPTIONS = {
    Signal.SIGHUP: ("Hangup",),
    Signal.SIGINT: ("Interrupt",),
    Signal.SIGILL: ("Illegal instruction", "illegal hardware instruction", "非法指令"),
    Signal.SIGABRT: ("Aborted", "IOT instruction", "已放弃", "已中止", "Abgebrochen"),
    Signal.SIGBUS: ("Bus error", "bus error", "总线错误"),
    Signal.SIGFPE: ("Floating point exception", "Floating-point exception", "浮点数例外"),
    Signal.SIGKILL: ("Killed", "killed", "已杀死", "Getötet", "強制終了", "Убито"),
    Signal.SIGSEGV: (
        "Segmentation fault", "segmentation fault", "段错误", "Speicherzugriffsfehler",
        "Erreur de segmentation", "Ошибка сегментирования",
    ),
    Signal.SIGUSR1: ("User defined signal 1",),
    Signal.SIGUSR2: ("User defined signal 2",),
    Signal.SIGTERM: ("Terminated", "已终止"),
    Signal.SIGXCPU: ("CPU time limit exceeded",),
}  # fmt: skip
_OTHER_NAMES = {  # of the kernel, Windows and a terminal
    Signal.SIGSEGV: ("segfault", "general protection", "access violation"),
    Signal.SIGILL: ("invalid opcode",),
    Signal.SIGFPE: ("divide error",),
    Signal.SIGINT: ("^C",),
}
_NAMES = {
    word: signal.name
    for signal, words in (*_DESCRIPTIONS.items(), *_OTHER_NAMES.items())
    for word in (*words, signal.name, str(signal.value))
}
_WINDOWS_STATUSES = {0xC0000005: "SIGSEGV", 0xC000001D: "SIGILL", 0xC0000409: "SIGABRT"}

DESCRIPTIONS = tuple(word for words in _DESCRIPTIONS.values() for word in words)


def name(word: str | None) -> str | None:
    """Return the name of the signal with this name, number or description."""
    return _NAMES.get(word or "")


def name_for_status(status: int) -> str | None:
    """Return the signal behind an exit status: Python gives -N for signal N, and a shell 128+N."""
    number = -status if status < 0 else status - 128
    return _WINDOWS_STATUSES.get(status % 2**32) or name(str(number))
