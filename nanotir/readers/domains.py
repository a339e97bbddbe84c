"""Decide whether a problem is maths or science.

Science is graded with a 1% tolerance, which would accept 821 for 820. So a row must show that it is
science, and one that leaves a doubt is maths.
"""

import re
import unicodedata

from .columns import RawRow, get_field
from .units import read_unit

# A data_source names a science set if it has one of the first words, and no others but the second.
# So "mega-science" does, and the title "Counting_for_Computer_Science" does not.
_SCIENCE_WORDS = {"science", "sciences", "megascience", "scienceqa"}
_OTHER_WORDS = set("mega natural physical physics chemistry biology stem qa train test val".split())

_MATHS_SUBJECT = re.compile(r"math|algebra|geometry|combinatorics|number theory|calculus")
_SCIENCE_SUBJECT = re.compile(r"physics|chemistry|biology|mechanics|magnetism|dynamics|optics")


def read_domain(row: RawRow, has_choices: bool) -> str:
    """Return the domain of a problem that has no tests: "science", "math" or the row's own."""
    if _is_science_set(data_source(row)):
        return "science"
    stated = get_field(row, "domain")
    if stated:
        return unicodedata.normalize("NFKC", str(stated)).strip(" .").lower()
    if has_choices or _is_measured(row):
        return "science"
    return "math"


def data_source(row: RawRow) -> str:
    """Return, in lower case, the name of the data set that a row of a verl mixture came from."""
    return str(row.get("data_source")).lower()


def _is_science_set(name: str) -> bool:
    """Say whether a row's data_source is the name of a science data set."""
    if "gpqa" in name:
        return True
    without_owner = name.rpartition("/")[2]
    words = set(re.findall("[a-z]+", without_owner))
    unknown_words = words - _SCIENCE_WORDS - _OTHER_WORDS
    return bool(words & _SCIENCE_WORDS) and not unknown_words


def _is_measured(row: RawRow) -> bool:
    """Say whether the answer is a measured quantity, which is rounded."""
    if "unit" not in row:
        return False
    subject = f"{row.get('subject')} {row.get('subfield')}".lower()
    if _MATHS_SUBJECT.search(subject):
        return False
    if _SCIENCE_SUBJECT.search(subject) or "answer_number" in row:  # SciBench, with a unit or none
        return True
    if "final_answer" in row:  # OlympiadBench gives units to its maths too, such as degrees
        return False
    return bool(read_unit(row))
