"""Write the problems and trajectories of orders.py: python samples/make_orders.py [FOLDER]

The training, dev and held-out problems each have customers of their own. The trajectories are
scripted, and their tool outputs are real. In them a customer has only one order, so RL has to
teach the choice among four.
"""

import random
import sys
from pathlib import Path
from typing import Any

SAMPLES = Path(__file__).resolve().parent
sys.path.insert(0, str(SAMPLES.parent))

from nanotir.chat import named_call_message  # noqa: E402
from nanotir.files import write_json_lines  # noqa: E402
from nanotir.samples.orders import ITEMS, Orders  # noqa: E402

CUSTOMERS = {
    "train": "Ada Ben Chen Dara Emil Gus Hana Ivan Jo Lena Mia Omar Raj Sam Tom Uma".split(),
    "dev": "Alma Bo Carl Dina Eva Finn".split(),
    "test": "Gina Hugo Ida Jack Kim Leo Nina Paul".split(),
}
SIZES = {"train": 480, "dev": 60, "test": 150}
REQUESTS = {
    "cancel": (
        "Cancel the {item} of {customer}.",
        "{customer} no longer wants the {item}.",
        "The {item} was a mistake, says {customer}.",
    ),
    "ship": (
        "Ship the {item} of {customer}.",
        "{customer} has paid, so send out the {item}.",
        "The {item} is packed and can go to {customer}.",
    ),
    "hold": (
        "Hold the {item} of {customer}.",
        "{customer} is away, so the {item} must wait.",
        "Keep the {item} here until {customer} is back.",
    ),
}


def make_rows(rng: random.Random, split: str, size: int, orders: int) -> list[dict[str, Any]]:
    """Draw `size` requests from the split's customers, each of whom has `orders` orders."""
    rows = []
    for customer in CUSTOMERS[split]:
        for item in ITEMS:
            for status, requests in REQUESTS.items():
                request = rng.choice(requests).format(customer=customer, item=item)
                prompt = [{"role": "user", "content": request}]
                columns = {"customer": customer, "item": item, "status": status, "count": orders}
                rows.append({"prompt": prompt} | columns)
    return rng.sample(rows, size)


def solve(row: dict[str, Any]) -> dict[str, Any]:
    """Script a trajectory: find the customer's orders, and then update the right one."""
    orders = Orders()
    orders.reset(**row)
    listed = orders.find(row["customer"])
    id_of_item = dict(line.split(": ") for line in listed.splitlines())
    id = int(id_of_item[row["item"]])
    messages = [
        *row["prompt"],
        named_call_message("", "find", {"customer": row["customer"]}),
        {"role": "tool", "content": listed},
        named_call_message("", "update", {"id": id, "status": row["status"]}),
        {"role": "tool", "content": orders.update(id, row["status"])},
    ]
    assert orders.get_reward() == 1
    return {"messages": messages}


def write_files(folder: Path) -> None:
    """Write the three splits of problems, and the trajectories for SFT."""
    rng = random.Random(0)
    for split, size in SIZES.items():
        write_json_lines(folder / f"orders_{split}.jsonl", make_rows(rng, split, size, orders=4))
    random.seed(0)  # for the orders' ids
    trajectories = map(solve, make_rows(rng, "train", 96, orders=1))
    write_json_lines(folder / "orders_trajectories.jsonl", trajectories)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]) if len(sys.argv) > 1 else SAMPLES)
