"""TRL's side of speed.py: its GRPOTrainer, with our sandbox as the tool and our reward."""

import asyncio
import tempfile
from typing import Any

import torch
from datasets import Dataset
from speed_workload import Meter, problems
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from nanotir.hardware import compute_dtype, cores_per_rank
from nanotir.recipes import Config
from nanotir.reward import is_correct, outcome_reward, overlong_penalty
from nanotir.sandbox import Sandbox

GENERATION: dict[str, dict[str, Any]] = {
    "generate": {},
    "continuous": {"use_transformers_continuous_batching": True},
    "vllm": {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 1024},
}


def trl_settings(cfg: Config, generation: str, micro_batch: int) -> dict[str, Any]:
    """Return the arguments of `GRPOConfig` that give TRL the same work as `cfg` gives us."""
    episodes = cfg.problems_per_step * cfg.group_size
    return {
        "num_generations": cfg.group_size,
        "per_device_train_batch_size": min(micro_batch, episodes),
        "gradient_accumulation_steps": max(1, episodes // micro_batch),
        "max_completion_length": cfg.max_response_tokens,
        "max_tool_calling_iterations": cfg.max_calls,
        "learning_rate": cfg.lr,
        "epsilon_high": cfg.clip_high,
        "loss_type": "dapo",  # the token mean
        "beta": 0.0,  # no reference model
        "bf16": compute_dtype(cfg.dtype) == torch.bfloat16,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        **GENERATION[generation],
    }


def run_trl(meter: Meter, cfg: Config, generation: str, micro_batch: int) -> None:
    """Train with TRL, a step each time that the meter gives it a turn."""
    sandbox = Sandbox(cores_per_rank(), cfg.tool_timeout, max_output=cfg.max_tool_output)

    async def code_interpreter(code: str) -> str:  # TRL runs async tools side by side
        """Run a Python program and return what it prints.

        Args:
            code: The program to run.
        """
        meter.totals["calls"] += 1
        result = await asyncio.wrap_future(sandbox.submit(code))
        return (result.stdout + result.stderr).rstrip()

    del code_interpreter.__annotations__["return"]  # it would make the prompt longer than ours

    def reward(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        rewards = []
        for messages, ids, gold in zip(completions, completion_ids, answer, strict=True):
            reply = messages[-1].get("content") or ""
            penalty = overlong_penalty(len(ids), cfg.max_response_tokens, cfg.overlong_buffer)
            rewards.append(outcome_reward(is_correct(reply, gold)) + penalty)
        return rewards

    class Turns(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            meter.wait()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.report()

    system = {"role": "system", "content": cfg.system_prompt}
    rows = []
    for problem in problems(cfg.max_calls):
        user = {"role": "user", "content": problem.question}
        rows.append({"prompt": [system, user], "answer": problem.answer})

    with sandbox, tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            **trl_settings(cfg, generation, micro_batch),
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            output_dir=folder,
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
        )
        trainer = GRPOTrainer(
            cfg.model, reward, arguments, Dataset.from_list(rows), tools=[code_interpreter]
        )
        trainer.add_callback(Turns())
        measure(trainer, meter)
        trainer.train()


def measure(trainer: Any, meter: Meter) -> None:
    """Put clocks and token counters around the parts of TRL's step."""
    sample = trainer._generate_and_score_completions

    def counted(inputs: Any) -> Any:
        batch = sample(inputs)
        meter.totals["prompt_tokens"] += int(batch["prompt_mask"].sum())
        meter.totals["response_tokens"] += int(batch["completion_mask"].sum())
        meter.totals["trained_tokens"] += int((batch["completion_mask"] * batch["tool_mask"]).sum())
        return batch

    trainer._generate_and_score_completions = counted
    trainer._generate = meter.timed("rollout", trainer._generate)
    trainer._generate_single_turn = meter.timed("sampling", trainer._generate_single_turn)
    trainer._calculate_rewards = meter.timed("grading", trainer._calculate_rewards)
    if trainer.use_vllm:
        engine = trainer.vllm_generation
        engine.sync_weights = meter.timed("weight_sync", engine.sync_weights)
