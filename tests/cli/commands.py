from pathlib import Path

from tests.project.scripts import python

JOB = Path(__file__).with_name("job.py")


def oomguard(*arguments, **options):
    return python("-m", "oomguard", *arguments, **options)


def line_with(comment):
    """The place in the job, as a message gives it."""
    (number,) = (number for number, line in enumerate(JOB.read_text().splitlines(), 1) if comment in line)
    return f"{JOB.name}:{number}"
