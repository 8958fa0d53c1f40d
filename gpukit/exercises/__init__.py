"""The checks behind the tutorials' exercises."""

from importlib import import_module

__all__ = ["check"]

# One module a lesson, in order. Each has `EXERCISES`: functions that try an answer, and raise if it is wrong.
_LESSONS = ("devices", "mnist", "loading", "saving", "char_rnn", "neural_ode", "transformer", "memory")


def check(number: str, answer: object) -> None:
    """Try a learner's answer to an exercise, such as "2.1", and print how it did."""
    import torch

    from gpukit.diagnosis import explain
    from gpukit.exercises.trying import WrongAnswerError
    from gpukit.report import printable

    exercises = {
        f"{lesson}.{index}": exercise
        for lesson, name in enumerate(_LESSONS, 1)
        for index, exercise in enumerate(import_module(f"{__name__}.{name}").EXERCISES, 1)
    }
    if number not in exercises:
        raise ValueError(f"there is no exercise {number!r}; they are {', '.join(exercises)}")
    if not torch.cuda.is_available():
        raise RuntimeError("the exercises need a GPU: run the lesson's first cell, or gpukit.simulate()")
    try:
        exercises[number](answer)
    except WrongAnswerError as error:
        why = str(error)
    except Exception as error:
        report = explain(error)
        why = report.message if report else f"It raised {type(error).__name__}: {error}"
    else:
        print(f"✓ {number} is right.")
        return
    print(f"✗ {number} is not right yet. {printable(why.splitlines()[0])}")
