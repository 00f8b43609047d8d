"""Saves and restores as a script with a folder does, but in memory."""

import io

import confser as cs
from confser.checkpoint import note_as_built


def started(tree):
    note_as_built(tree)
    return tree


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


def restored(source, target, **options):
    cs.restore(source if isinstance(source, io.BytesIO) else saved(source), target, **options)
    return target
