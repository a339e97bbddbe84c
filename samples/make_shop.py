"""Write the shop example's table, problems and trajectories: python samples/make_shop.py [FOLDER]

No question states a price or a stock. Those are drawn at random, and only the tools of shop.py
know them. The dev and held-out problems each have items of their own, which training never meets.

The trajectories are scripted: a template writes each call and the answer. Their tool outputs are
real, since each call is run. They leave out some kinds of problem, which RL has to find.
"""

import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SAMPLES = Path(__file__).resolve().parent
sys.path.insert(0, str(SAMPLES.parent))

from nanotir.chat import call_message, named_call_message  # noqa: E402
from nanotir.files import write_json_lines  # noqa: E402
from nanotir.sandbox import run_python  # noqa: E402
from nanotir.tools import Toolbox, load_tools  # noqa: E402

NAMES = "Ada Ben Chen Dara Emil Gus Hana Ivan Jo Lena Mia Omar Raj Sam".split()
COLOURS = "black blue brown green grey orange pink purple red silver white yellow".split()
THINGS = """bags belts bowls boxes brushes candles caps chairs clocks coats combs cups forks hats
jars kites lamps mats mugs pans pens plates ropes rugs shirts spoons tents towels toys vases
""".split()


@dataclass(frozen=True)
class Kind:
    """A kind of problem: a fact to look up, what to compute from it, and the ways to ask."""

    name: str
    tool: str  # the tool that looks the fact up, which is also the fact's column in the table
    formula: str | None  # from the fact and the question's numbers; None if the fact is the answer
    questions: tuple[str, ...]


LOOK_UP_ONLY = [
    Kind("price", "price", None, ("What is the price of {item}?",)),
    Kind("stock", "stock", None, ("How many {item} are in stock?",)),
]
TAUGHT = [
    Kind(
        "cost",
        "price",
        "{fact} * {few}",
        (
            "{name} buys {few} {item}. What is the total price?",
            "What is the price of {few} {item}?",
        ),
    ),
    Kind(
        "sold",
        "stock",
        "{fact} - {many}",
        (
            "The shop sells {many} {item}. How many are left in stock?",
            "{name} takes {many} {item} from the stock. How many are left?",
        ),
    ),
]
UNTAUGHT = [  # other situations, with the same two operations
    Kind(
        "daily",
        "price",
        "{fact} * {few}",
        (
            "{name} pays for one of the {item} a day, for {few} days. How many cents is that?",
            "A class of {few} needs {item}, one each. What is the cost?",
        ),
    ),
    Kind(
        "broken",
        "stock",
        "{fact} - {many}",
        (
            "Of the {item} in stock, {many} are broken. How many are good?",
            "A flood ruins {many} of the shop's {item}. How many remain?",
        ),
    ),
]


def make_table(rng: random.Random) -> list[dict[str, Any]]:
    """Return every item in a random order, each with a random price and stock."""
    items = [f"{colour} {thing}" for colour in COLOURS for thing in THINGS]
    rng.shuffle(items)
    table = []
    for item in items:
        price, stock = rng.randint(120, 999), rng.randint(1_000, 9_999)
        table.append({"item": item, "price": price, "stock": stock})
    return table


def make_problems(
    rng: random.Random, kinds: list[Kind], rows: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Make a problem about each row of the table. The kinds take turns."""
    problems = []
    for number, row in enumerate(rows):
        kind = kinds[number % len(kinds)]
        numbers = {"few": rng.randint(12, 99), "many": rng.randint(120, 999)}
        template = rng.choice(kind.questions)
        question = template.format(item=row["item"], name=rng.choice(NAMES), **numbers)
        formula_template = kind.formula or "{fact}"
        formula = formula_template.format(fact=row[kind.tool], **numbers)
        problem = {"question": question, "answer": str(eval(formula)), "kind": kind.name}
        problems.append(problem | {"item": row["item"], "tool": kind.tool, "formula": formula})
    return problems


def solve(problem: dict[str, Any], toolbox: Toolbox) -> dict[str, Any]:
    """Script a trajectory: look the fact up, compute if there is need, and box the last output."""
    arguments = {"item": problem["item"]}
    output = toolbox.submit(problem["tool"], arguments).result().stdout
    messages = [
        {"role": "user", "content": problem["question"]},
        named_call_message("", problem["tool"], arguments),
        {"role": "tool", "content": output},
    ]
    if problem["formula"] != output:  # they are equal if the fact itself is the answer
        code = f"print({problem['formula']})"
        output = run_python(code).stdout.rstrip()
        messages += [call_message("", code), {"role": "tool", "content": output}]
    messages.append({"role": "assistant", "content": f"\\boxed{{{output}}}"})
    return {"messages": messages, "answer": problem["answer"]}


def write_files(folder: Path) -> None:
    """Write the table, the three splits of problems, and the trajectories for SFT."""
    rng = random.Random(0)
    table = make_table(rng)
    write_json_lines(folder / "shop_table.jsonl", sorted(table, key=lambda row: row["item"]))

    held_out, dev, training = table[:120], table[120:180], table[180:]
    for name, rows in {"test": held_out, "dev": dev, "train": training}.items():
        problems = make_problems(rng, TAUGHT + UNTAUGHT, rows)
        shown = [{key: row[key] for key in ("question", "answer", "kind")} for row in problems]
        write_json_lines(folder / f"shop_{name}.jsonl", shown)

    if not (folder / "shop.py").exists():  # it reads the table that lies beside it
        shutil.copy(SAMPLES / "shop.py", folder)
    toolbox = load_tools([f"{folder / 'shop.py'}:{name}" for name in ("price", "stock")])
    problems = make_problems(rng, LOOK_UP_ONLY + 2 * TAUGHT, training[:120])
    trajectories = [solve(problem, toolbox) for problem in problems]
    write_json_lines(folder / "shop_trajectories.jsonl", trajectories)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]) if len(sys.argv) > 1 else SAMPLES)
