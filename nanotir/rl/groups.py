"""Sample and grade k episodes of each problem. RL, evaluation and curation all do that here."""

from nanotir.data import Problem
from nanotir.ranks import share
from nanotir.recipes import Config
from nanotir.rl.environments import play_environments
from nanotir.rl.grading import Grader, Group, Verdict, as_groups
from nanotir.rollout import Agent, Episode, Sampling, rollout


def sample_groups(
    agent: Agent,
    problems: list[Problem],
    k: int,  # episodes of each problem; in RL, this is G
    sampling: Sampling,
    cfg: Config,
    problems_before: int = 0,  # those sampled in earlier steps, so that each episode's seed is new
    progress: str | None = None,  # the title of a progress bar
) -> list[Group]:
    """Return a graded group for each problem. Each rank samples a part, and all get the whole."""
    # `all_problems` and `all_indices` have an entry for each episode. An episode's index counts
    # from the start of the run, and goes into its seed. So it has the same seed on 1 GPU and on 8.
    all_problems = [problem for problem in problems for _ in range(k)]
    all_indices = range(problems_before * k, (problems_before + len(problems)) * k)

    def sample_my_part(part: slice) -> list[tuple[Episode, Verdict]]:
        my_problems = all_problems[part]
        my_indices = all_indices[part]
        if cfg.environment:  # an option: each episode has tools with a state of their own
            return play_environments(agent, my_problems, my_indices, k, sampling, cfg, progress)

        questions = [cfg.phrase(problem.question, problem.domain) for problem in my_problems]
        # `grader` calls `grade` from reward.py on each episode that ends, while the others go on.
        with Grader(my_problems, agent.sandbox, cfg) as grader:
            rollout(
                agent,
                questions,
                seed=sampling.seed,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                progress=progress,
                indices=my_indices,
                on_end=grader.add,
                systems=[problem.system for problem in my_problems],
            )
            return grader.results()

    # `share` calls `sample_my_part` once on each rank, and then gives every rank all the results.
    # Rank 3 of 8 gets the slice [3::8], so a hard problem's long episodes are spread over ranks.
    graded_episodes = share(len(all_problems), sample_my_part)
    return as_groups(problems, graded_episodes)
