"""The teacher of stage 1: an earlier run, or a recipe that this run fits first."""

import os

from patchnet import ranks, recipes
from patchnet.pipeline.session import Session
from patchnet.tasks.comparison import TEACHER, fitted_recipe, measured
from patchnet.tasks.lessons import Lessons
from patchnet.tasks.scene_classifier import SceneClassifier

Teacher = SceneClassifier | str | os.PathLike[str] | None


def loaded(teacher: Teacher) -> SceneClassifier | str | None:
    """A fitted model, or a recipe's name. A folder of that name is reached as ./NAME."""
    if teacher is None or isinstance(teacher, SceneClassifier) or teacher in recipes.names("fit"):
        return teacher  # type: ignore[return-value]
    return SceneClassifier.load_from_checkpoint(teacher)


def lessons_of(session: Session, teacher: SceneClassifier | str) -> Lessons:
    """Also scores the teacher, as a baseline."""
    state, runtime, cache = session.state, session.runtime, session.module.cache
    if isinstance(teacher, str):
        path = session.folder.progress / "teacher.ckpt"
        if ranks.on_first(path.exists) and TEACHER in state.seconds:
            teacher = SceneClassifier.load_from_checkpoint(path)
        else:
            with session.timed(TEACHER):
                # Without the validation images, or they would reach the student through its labels.
                teacher, held_out = fitted_recipe(teacher, session.module, session.data, runtime, hold_out=True)
            state.hold(*held_out)
            ranks.on_first(lambda model=teacher: model.save(path))  # type: ignore[misc]
    teacher.model.require_fitted()
    teacher.cache, data = cache, session.data
    with session.timed("lessons"):
        lessons = Lessons(teacher.model, data, cache, runtime)
        known = teacher.model.seen.recognises(*data.seen(data.plan.scored)[:2]).any()
        if TEACHER not in state.baselines and len(data.plan.scored) and not known:
            found = measured(teacher, data, runtime, data.plan.scored)
            state.baselines[TEACHER] = found._replace(seconds=state.seconds.get(TEACHER, 0))
    state.guesses = lessons.scores.softmax(1) * lessons.familiar[:, None]
    session.folder.save()
    return lessons
