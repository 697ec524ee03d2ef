"""The command line: it parses, calls a workflow, and prints. Nothing heavy is imported for `--help`."""

import errno
import signal
import sys
from collections.abc import Sequence

import semiseg
from semiseg.console import help
from semiseg.console.terminal import printing_messages, python_command, semiseg_command
from semiseg.errors import Interrupted, UserError, did_you_mean
from semiseg.io.shell import shell_line
from semiseg.runtime.process import is_first_rank, isolated, tune_process


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. It exits with 1 after a user's mistake, and with 128 plus its number after a signal."""
    words = list(sys.argv[1:] if args is None else args)
    program = shell_line(semiseg_command())
    if not words or words[0] in ("-h", "--help"):
        print(help.overview(program))
        return
    try:
        with printing_messages():
            status = _run(words, program)
    except Interrupted as stop:
        if is_first_rank():
            print(f"{stop}\nNext, resume:\n  {program} {shell_line(words)}", file=sys.stderr)
        status = 128 + stop.signal_number
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        message = _users_mistake(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        status = 1
    if status:
        sys.exit(status)


def _run(words: list[str], program: str) -> int:
    command, *options = words
    if command not in help.USAGES:
        raise UserError(
            f"There is no command {command!r}.{did_you_mean(command, help.USAGES)} "
            f"Choose from {', '.join(help.USAGES)}."
        )
    if "-h" in options or "--help" in options:
        print(help.command_help(program, command))
        sys.exit(0)

    tune_process()
    from semiseg.console.outcomes import OUTCOMES, Call, print_failed_check, take_json_flag
    from semiseg.workflows.signature import parse

    function = getattr(semiseg, help.function_name(command))
    options, as_json = take_json_flag(options) if command == "check" else (options, False)
    try:
        with isolated():
            settings = parse(function, options, prog=f"{program} {command}")
        result = function(**settings)
    except UserError as error:
        if as_json:
            print_failed_check(error)
        raise
    if not is_first_rank():
        return 0

    outcome = OUTCOMES[command](result, Call([command, *options], settings, as_json))
    start = python_command() if outcome.is_for_python else semiseg_command()
    heading = f"error: {outcome.advice}" if outcome.failed else f"Next, {outcome.advice}"
    stream = sys.stderr if outcome.failed or as_json else sys.stdout
    sys.stdout.flush()
    print(f"{heading}:\n  {shell_line([*start, *outcome.next_step])}", file=stream)
    return 1 if outcome.failed else 0


def _users_mistake(error: BaseException | None) -> str | None:
    """Return the message, if this error or one that it wraps is the user's to fix."""
    while error is not None:
        if isinstance(error, UserError):
            return str(error).rpartition("UserError: ")[2].strip()  # A loader worker prefixes its traceback.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            where = f" for {error.filename}" if error.filename else ""
            return f"There is no room on the disk{where}. Free some, and run the same command again."
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename}: {error.strerror}."
        error = error.__cause__
    return None
