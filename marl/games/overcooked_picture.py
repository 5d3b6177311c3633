"""How Overcooked looks."""

from marl.envs.canvas import Canvas
from marl.envs.game import State
from marl.games.overcooked_items import COOKED, PLATE, kinds_in
from marl.games.overcooked_layouts import BUTTON, FLOOR, INDICATOR, PILE, PLATES, POT, SERVING, Kitchen
from marl.games.pictures import GREEN, GREY

TILES = {FLOOR: "#f6f2ea", SERVING: "#2e9e5b", INDICATOR: "#39404f", BUTTON: "#39404f"}
WOOD, BROTH = "#c9ad86", "#a8571b"
INGREDIENTS = ("#f2c230", "#d64545", "#5fae3c", "#8e55c9", "#1aa3a3", "#e67e00", "#d558a5", "#5b3a1e", "#9ad", "#222")
COOKS = ("#3572d4", "#b8438f", "#178a8a", "#7f8f1f", "#c2571a", "#6a4bc4", "#8a6240", "#556")
STEPS = ((1, 0), (0, -1), (-1, 0), (0, 1))
"""Right, down, left and up, on the canvas."""


def draw(canvas: Canvas, kitchen: Kitchen, state: State, sight: int | None) -> None:
    """Draw one env. A square in a cook's colour is what it sees."""
    width, height, recipe = kitchen.width, kitchen.height, int(state["recipe"])
    canvas.view((-0.6, 0.6 + 0.16 * max(width, height)), (width - 0.4, 0.4 - height))
    for cell, (tile, item, timer) in enumerate(zip(kitchen.tiles, state["contents"], state["timer"], strict=True)):
        _tile(canvas, cell % width, -(cell // width), tile, int(item), int(timer), recipe)
    for cook, cell in enumerate(state["position"].tolist()):
        x, y = cell % width, -(cell // width)
        right, up = STEPS[state["direction"][cook]]
        if sight is not None:
            reach = sight + 0.46 - 0.04 * cook
            corner = max(x - reach, -0.5), min(y + reach, 0.5)
            canvas.box(corner, (min(x + reach, width - 0.5), max(y - reach, 0.5 - height)), COOKS[cook], filled=False)
        canvas.circle((x + 0.3 * right, y + 0.3 * up), 0.14, COOKS[cook])
        canvas.circle((x, y), 0.32, COOKS[cook])
        canvas.text((x - 0.08 * right, y - 0.08 * up), cook, "white", width=0.5)
        _item(canvas, x + 0.34 * right, y + 0.34 * up, int(state["held"][cook]), 0.7)

    canvas.view((0, 0), (1, 1))
    canvas.text((0.17, 0.955), "recipe", GREY)
    for i, kind in enumerate(kinds_in(recipe)):
        canvas.circle((0.27 + 0.05 * i, 0.955), 0.02, INGREDIENTS[kind])
    score = f"{int(state['soups'])} right, {int(state['wrong_soups'])} wrong"
    canvas.text((0.72, 0.955), score, GREEN if state["delivered"] else GREY)


def _tile(canvas: Canvas, x: float, y: float, tile: int, item: int, timer: int, recipe: int) -> None:
    canvas.box((x - 0.48, y - 0.48), (x + 0.48, y + 0.48), TILES.get(tile, WOOD))
    if tile == POT:
        canvas.box((x - 0.44, y - 0.06), (x + 0.44, y + 0.06), "#222")
        canvas.circle((x, y), 0.36, "#222")
    elif tile == SERVING:
        canvas.text((x, y), "serve", "white", width=0.9)
    elif tile >= PLATES:
        for right, up in ((-0.2, -0.17), (0.2, -0.17), (0, 0.18)):
            canvas.circle((x + right, y + up), 0.19, "white" if tile == PLATES else INGREDIENTS[tile - PILE])
    elif tile == INDICATOR or (tile == BUTTON and timer):
        _item(canvas, x, y, recipe)
    elif tile == BUTTON:
        canvas.text((x, y), "?", "white", 18, width=0.9)
    _item(canvas, x, y, item)
    if timer:
        canvas.text((x + 0.33, y - 0.35), timer, "white", 12, width=0.36)


def _item(canvas: Canvas, x: float, y: float, item: int, size: float = 1.0) -> None:
    if item & PLATE:
        canvas.circle((x, y), 0.33 * size, GREY)
        canvas.circle((x, y), 0.31 * size, "white")
    if item & COOKED:
        canvas.circle((x, y), 0.27 * size, BROTH)
    kinds = kinds_in(item)
    if len(kinds) == 1:
        canvas.circle((x, y), 0.19 * size, INGREDIENTS[kinds[0]])
        return
    for kind, (right, up) in zip(kinds, ((-0.12, -0.08), (0.12, -0.08), (0, 0.13)), strict=False):
        canvas.circle((x + right * size, y + up * size), 0.11 * size, INGREDIENTS[kind])
