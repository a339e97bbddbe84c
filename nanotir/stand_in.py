"""Be the process that a launcher kills, so that the real one has time to save.

After a stop, `accelerate launch` waits 5 seconds. Then it kills the process that it started, and
all that descend from it. With several ranks it waits 30 seconds, and kills each rank's process
group. No process can refuse that, and a save may take minutes. So the launcher's child becomes this
small script, and starts the real command where the launcher does not look:

    launcher
        stand-in      waits, and exits with the trainer's status
    keeper            an orphan, since its parent has exited. It reports the trainer's status
        trainer       the real command, with the same terminal, folder and environment

The stand-in holds one end of a pipe, the lifeline. It closes that end on a signal to stop, or if
the launcher is gone, and a kill closes it too. The trainer then stops as it would on SIGTERM. So a
save outlives the launcher, but training does not.

`process_group.outlive_launcher` runs this file by its path, so it imports nothing of the project.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

LIFELINE = "NANOTIR_LIFELINE"  # the variable that gives the trainer the descriptor of its end


def main(command: list[str]) -> int:
    """Run `command` out of the launcher's reach, and return its exit status."""
    launcher = os.getppid()
    stops = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: stops.append(received))
    trainers_end, our_end = os.pipe()
    status_reader, status_writer = os.pipe()

    # torch gives each of several ranks a process group. A single rank shares the terminal's, and
    # the trainer stays in that one, where Ctrl-Z and a second Ctrl-C reach it.
    has_own_group = os.getpgrp() == os.getpid()
    if os.fork() == 0:
        os.close(our_end)
        if has_own_group:
            os.setsid()
        if os.fork() == 0:
            _keep(command, trainers_end, status_writer)
        os._exit(0)
    os.wait()
    os.close(status_writer)

    while not stops and os.getppid() == launcher:
        has_ended, _, _ = select.select([status_reader], [], [], 0.1)
        if has_ended:
            break
    os.close(our_end)
    status = os.read(status_reader, 1)
    return status[0] if status else 1


def _keep(command: list[str], lifeline: int, status_writer: int) -> None:
    """Run the trainer, and report its exit status as a shell would."""
    os.environ[LIFELINE] = str(lifeline)
    status = subprocess.call(command, pass_fds=[lifeline])
    with suppress(BrokenPipeError):  # the launcher may have killed the stand-in
        os.write(status_writer, bytes([status if status >= 0 else 128 - status]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
