"""An environment with state: --environment samples/orders.py:Orders

A customer asks for a change to one of their orders. The order's id is drawn at random for each
group, so the model must look it up before it can update the right row.
"""

import random
import sqlite3
from typing import Literal

ITEMS = """bag belt bowl brush candle chair clock coat comb cup fork hat jar kite lamp mat mug pan
pen plate rope rug shirt spoon tent towel vase""".split()


class Orders:
    def reset(self, customer: str, item: str, status: str, count: int, **others: object) -> None:
        """Fill a new database, in which `customer` has `count` orders. One is of `item`."""
        other_items = random.sample([other for other in ITEMS if other != item], count - 1)
        orders = [(customer, one) for one in (item, *other_items)] + [("Zoe", item)]
        ids = random.sample(range(100, 1000), len(orders))

        self._db = sqlite3.connect(":memory:")
        self._db.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, customer, item, status)")
        for id, (name, ordered) in zip(ids, orders, strict=True):
            self._db.execute("INSERT INTO orders VALUES (?, ?, ?, 'open')", (id, name, ordered))
        self._goal = dict.fromkeys(ids, "open") | {ids[0]: status}
        self.done = False

    def find(self, customer: str) -> str:
        """List a customer's orders.

        Args:
            customer: A name.
        """
        rows = self._db.execute("SELECT item, id FROM orders WHERE customer = ?", (customer,))
        return "\n".join(f"{item}: {id}" for item, id in rows) or "no orders"

    def update(self, id: int, status: Literal["cancel", "ship", "hold"]) -> str:
        """Change an order.

        Args:
            id: From find.
            status: What to do.
        """
        changed = self._db.execute("UPDATE orders SET status = ? WHERE id = ?", (status, id))
        if changed.rowcount == 0:
            raise LookupError("no such order")  # the model reads this, and may try again
        self.done = True
        return "ok"

    def get_reward(self) -> float:
        """Give 1 if the right order has the right status, and no other has changed."""
        return float(dict(self._db.execute("SELECT id, status FROM orders")) == self._goal)
