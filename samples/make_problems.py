"""Write the demo's word problems: python samples/make_problems.py [FOLDER]

The numbers are too large for a small model to work with unaided, so it has to use the tool. The
teacher's problems, which become the SFT data, leave out some kinds: RL has to find those.
No two problems, in one file or across files, have the same question.
"""

import json
import math
import random
import sys
from collections.abc import Callable
from pathlib import Path

NAMES = "Ada Ben Chen Dara Emil Farah Gus Hana Ivan Jo Kofi Lena Mia Noor Omar Pia Raj Sam".split()
THINGS = "apples beads bolts books bricks candles cards coins eggs nails pens seeds stamps".split()
PLACES = "depot factory farm market museum school shop warehouse workshop".split()
BOXES = "bags baskets boxes crates jars sacks trays".split()

Numbers = tuple[dict[str, int], int]  # the numbers in the question, and the answer
Draw = Callable[[int, int], int]  # draws an integer between two bounds, both included

# Each function below is one kind of problem. It draws the numbers and works out the answer.


def total(draw: Draw) -> Numbers:
    a, b, c = (draw(1_000, 99_999) for _ in range(3))
    return {"a": a, "b": b, "c": c}, a + b + c


def difference(draw: Draw) -> Numbers:
    a, b = draw(50_000, 999_999), draw(1_000, 49_999)
    return {"a": a, "b": b}, a - b


def product(draw: Draw) -> Numbers:
    a, b = draw(120, 9_999), draw(23, 999)
    return {"a": a, "b": b}, a * b


def product_minus(draw: Draw) -> Numbers:
    a, b, c = draw(120, 999), draw(43, 999), draw(500, 4_999)
    return {"a": a, "b": b, "c": c}, a * b - c


def share(draw: Draw) -> Numbers:
    each, b = draw(120, 9_999), draw(13, 99)
    return {"a": each * b, "b": b}, each


def divisor(draw: Draw) -> Numbers:
    common = draw(12, 499)
    a, b = common * draw(11, 99), common * draw(100, 299)
    return {"a": a, "b": b}, math.gcd(a, b)


def root(draw: Draw) -> Numbers:
    side = draw(120, 2_999)
    return {"a": side * side}, side


def remainder(draw: Draw) -> Numbers:
    b = draw(113, 999)
    a = b * draw(100, 999) + draw(11, b - 1)
    return {"a": a, "b": b}, a % b


def two_products(draw: Draw) -> Numbers:
    a, b, c, d = draw(120, 999), draw(12, 99), draw(120, 999), draw(12, 99)
    return {"a": a, "b": b, "c": c, "d": d}, a * b + c * d


def in_and_out(draw: Draw) -> Numbers:
    a, b, c = draw(20_000, 99_999), draw(1_000, 19_999), draw(1_000, 19_999)
    return {"a": a, "b": b, "c": c}, a - b + c


def average(draw: Draw) -> Numbers:
    a, b, c = (draw(1_000, 9_999) for _ in range(3))
    c -= (a + b + c) % 3  # so that the average is a whole number
    return {"a": a, "b": b, "c": c}, (a + b + c) // 3


def power(draw: Draw) -> Numbers:
    a, b = draw(13, 199), draw(3, 5)
    return {"a": a, "b": b}, a**b


def range_sum(draw: Draw) -> Numbers:
    a, b = draw(11, 199), draw(300, 2_999)
    return {"a": a, "b": b}, sum(range(a, b + 1))


def square_sum(draw: Draw) -> Numbers:
    a = draw(30, 999)
    return {"a": a}, sum(n * n for n in range(1, a + 1))


EASY = {
    total: [
        "A {place} sold {a} {things} in May, {b} in June and {c} in July. How many is that in all?",
        "{name} has {a} {things}, finds {b} more and is given {c}. How many does {name} have now?",
        "Three towns have {a}, {b} and {c} people. What is their total population?",
    ],
    difference: [
        "A {place} had {a} {things} and sold {b}. How many are left?",
        "{name} has {b} {things} and wants to have {a}. How many more are needed?",
        "A trip is {a} meters long. {name} has covered {b} meters. How far is there to go?",
    ],
    product: [
        "A {place} has {a} {boxes} with {b} {things} in each. How many {things} is that?",
        "{name} earns {a} dollars a week. How much does {name} earn in {b} weeks?",
        "A field is {a} meters long and {b} meters wide. What is its area?",
    ],
    product_minus: [
        "{name} buys {a} {boxes} of {b} {things} each and gives away {c} {things}. "
        "How many remain?",
        "A hall has {a} rows of {b} seats, and {c} seats are taken. How many are free?",
        "A {place} makes {a} {things} a day for {b} days, but {c} are lost. How many are left?",
    ],
    share: [
        "{a} {things} are shared equally among {b} people. How many does each get?",
        "A {place} packs {a} {things} in {boxes} of {b}. How many {boxes} does it fill?",
        "{name} pays {a} dollars in {b} equal payments. How large is one payment?",
    ],
    divisor: [
        "What is the greatest common divisor of {a} and {b}?",
        "{name} needs the greatest common divisor of {b} and {a}. What is it?",
    ],
    root: [
        "What is the square root of {a}?",
        "A square field has an area of {a} square meters. How long is one side?",
    ],
}
HARD = {
    remainder: [
        "What is the remainder when {a} is divided by {b}?",
        "{name} packs {a} {things} in full {boxes} of {b}. What is the remainder?",
    ],
    two_products: [
        "{name} buys {a} {things} at {b} cents each and {c} cups at {d} cents each. Total cost?",
        "A {place} has {a} {boxes} of {b} {things} and {c} tins of {d}. How many {things} in all?",
    ],
    in_and_out: [
        "A {place} had {a} {things}. It sold {b} and then bought {c} more. How many has it now?",
        "{name} has {a} dollars, spends {b} and then earns {c}. How much does {name} have now?",
    ],
    average: [
        "{name} scored {a}, {b} and {c} points in three games. What is the average score?",
        "Three {boxes} weigh {a}, {b} and {c} grams. What is their mean weight?",
    ],
    power: [
        "What is {a} to the power of {b}?",
        "{name} raises the number {a} to the power {b}. What is the result?",
    ],
    range_sum: [
        "What is the sum of all the integers from {a} to {b}, inclusive?",
        "{name} adds up every whole number from {a} to {b}, inclusive. What is the sum?",
    ],
    square_sum: [
        "What is the sum of the squares of the integers from 1 to {a}?",
        "{name} squares each number from 1 to {a} and adds the results. What is the sum?",
    ],
}
SUMS = {  # how a solution in plain text works these out
    total: "{a} + {b} + {c}",
    difference: "{a} - {b}",
    product: "{a} * {b}",
    product_minus: "{a} * {b} - {c}",
    share: "{a} / {b}",
}
QUESTIONS = EASY | HARD
FILES = {  # how many problems of each kind
    "teacher.jsonl": dict.fromkeys(EASY, 36),
    "train.jsonl": dict.fromkeys(QUESTIONS, 60),
    "dev.jsonl": dict.fromkeys(QUESTIONS, 15),
    "test.jsonl": dict.fromkeys(QUESTIONS, 15),
    # On divisors and roots the teacher often forgets an import, and then repairs its call.
    "demo_teacher.jsonl": dict.fromkeys([*EASY, average, range_sum, square_sum], 10)
    | {divisor: 26, root: 26},
    # RL learns from groups that have both right and wrong episodes. The student almost never
    # solves the sums that need a loop, and it almost always solves a power.
    "demo_train.jsonl": dict.fromkeys(QUESTIONS, 40)
    | {divisor: 50, root: 50, average: 20, power: 20, range_sum: 0, square_sum: 0},
}


def write_files(folder: Path) -> None:
    """Write each of `FILES`, and the solutions without a tool that `curate.py stitch` reads."""
    rng = random.Random(0)
    seen = set()
    solutions = []
    for name, counts in FILES.items():
        rounds = range(max(counts.values()))  # the kinds take turns, until each has its count
        kinds = [kind for turn in rounds for kind in counts if turn < counts[kind]]
        rows: list[dict[str, str]] = []
        while len(rows) < len(kinds):
            kind = kinds[len(rows)]
            numbers, answer = kind(rng.randint)
            # Checking the numbers also keeps out the same problem in other words.
            key = (kind, *numbers.values())
            if key in seen:
                continue
            seen.add(key)
            words = {"name": NAMES, "things": THINGS, "place": PLACES, "boxes": BOXES}
            chosen = {slot: rng.choice(options) for slot, options in words.items()}
            question = rng.choice(QUESTIONS[kind]).format(**numbers, **chosen)
            rows.append({"question": question, "answer": str(answer), "kind": kind.__name__})
            if name == "teacher.jsonl" and kind in SUMS:
                text = f"We get {SUMS[kind].format(**numbers)} = {answer}. So \\boxed{{{answer}}}."
                solutions.append({"question": question, "response": text, "answer": str(answer)})
        write_rows(folder / name, rows)
    write_rows(folder / "solutions.jsonl", solutions)


def write_rows(file: Path, rows: list[dict[str, str]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_arithmetic(folder: Path) -> None:
    """Write arithmetic for a base model, which can do only the smallest numbers without code."""
    rng = random.Random(0)
    seen = {(12, "*", 34), (27, "+", 52)}  # the few-shot examples in its prompt
    ranges = [(2, 19), (20, 99), (100, 999), (1000, 9999)]
    for name, count in {"arithmetic_test.jsonl": 96, "arithmetic_train.jsonl": 720}.items():
        rows: list[dict[str, str]] = []
        while len(rows) < count:
            low, high = ranges[len(rows) % len(ranges)]
            sign = "+-*"[len(rows) % 3]
            b, a = sorted(rng.randint(low, high) for _ in range(2))
            if (b, sign, a) not in seen:
                seen.add((b, sign, a))
                answer = {"+": a + b, "-": a - b, "*": a * b}[sign]
                rows.append({"question": f"What is {a} {sign} {b}?", "answer": str(answer)})
        write_rows(folder / name, rows)


if __name__ == "__main__":
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    write_files(out)
    write_arithmetic(out)
