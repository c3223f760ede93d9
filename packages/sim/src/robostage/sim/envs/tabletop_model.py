"""The MuJoCo model of our tasks: robosuite's Lift, with the same physics and visuals that are cheap to render."""

from typing import Any
from xml.etree import ElementTree

import numpy as np

from robostage.sim.runtime import import_robosuite, mujoco

TABLE_HEIGHT = 0.8
CUBE_HALF = 0.021
CUBE_BODY = "cube_main"

_TABLE_SIDE = 0.8
_TEXTURE_SIDE = 512
_AGENT_CAMERA = {"pos": "0.52 0 1.35", "quat": "0.638 0.305 0.305 0.638"}  # LIBERO's angle, nearer the table
_VISUAL = {"group": "1", "contype": "0", "conaffinity": "0"}
_WHITE = "0.92 0.92 0.92 1"
_SIMPLER_SHAPES = {
    "gripper0_right_gripper": {"type": "mesh", "mesh": "slim_hand", "quat": "1 0 0 1"},
    "robot0_link1": {"type": "cylinder", "size": "0.06", "fromto": "0 0 -0.2 0 0 0"},
}
_COLOURS = {
    "cube_g0": "0.85 0.1 0.08 1",
    "robot0_link7_collision": "0.55 0.55 0.58 1",
    "gripper0_finger1_collision": "0.3 0.3 0.33 1",
    "gripper0_finger2_collision": "0.3 0.3 0.33 1",
    **{f"robot0_link{link}_collision": _WHITE for link in (0, 2, 3, 4, 5, 6)},
}


def build_model(fixtures: list[ElementTree.Element]) -> Any:
    root = _robosuite_scene()
    _replace_visuals(root)
    _child(root, "worldbody").extend(fixtures)
    model = mujoco.MjModel.from_xml_string(ElementTree.tostring(root, encoding="unicode"))
    model.tex_data[:] = _stone_texture().ravel()
    return model


def _robosuite_scene() -> ElementTree.Element:
    models = import_robosuite().models
    robot = models.robots.Panda()
    robot.add_mount(models.mounts.RethinkMount())
    robot.add_gripper(models.grippers.PandaGripper())
    robot.set_base_xpos(robot.base_xpos_offset["table"](_TABLE_SIDE))
    arena = models.arenas.TableArena((_TABLE_SIDE, _TABLE_SIDE, 0.05), table_offset=(0, 0, TABLE_HEIGHT))
    cube = models.objects.BoxObject("cube", size=[CUBE_HALF] * 3)
    return ElementTree.fromstring(models.tasks.ManipulationTask(arena, [robot], cube).get_xml())


def _child(parent: ElementTree.Element, path: str) -> ElementTree.Element:
    return parent.findall(path)[0]


def _replace_visuals(root: ElementTree.Element) -> None:
    """Draw the collision shapes, which have a few hundred triangles each, in place of the finely meshed shells."""
    for parent in list(root.iter()):
        for geom in parent.findall("geom"):
            geom.attrib.pop("material", None)
            if geom.get("contype") == geom.get("conaffinity") == "0":
                parent.remove(geom)
            elif (name := geom.get("name", "")) in _COLOURS:
                shape = {key: value for key, value in geom.items() if key in ("type", "mesh", "size", "pos", "quat")}
                ElementTree.SubElement(parent, "geom", {**shape, **_VISUAL, "rgba": _COLOURS[name]})

    assets, world = _child(root, "asset"), _child(root, "worldbody")
    # The hand's collision mesh would hide the fingers from the wrist camera, and link 1's has 12,000 triangles.
    slim_hand = {"name": "slim_hand", "file": _child(assets, "mesh[@name='gripper0_hand']").attrib["file"]}
    ElementTree.SubElement(assets, "mesh", slim_hand, scale="0.6 1 0.9")
    for body, shape in _SIMPLER_SHAPES.items():
        ElementTree.SubElement(_child(world, f".//body[@name='{body}']"), "geom", {**shape, **_VISUAL, "rgba": _WHITE})

    meshes = {geom.get("mesh") for geom in root.iter("geom")}
    assets[:] = [asset for asset in assets if asset.tag == "mesh" and asset.get("name") in meshes]
    side = str(_TEXTURE_SIDE)
    ElementTree.SubElement(assets, "texture", name="stone", type="2d", builtin="flat", width=side, height=side)
    ElementTree.SubElement(assets, "material", name="stone", texture="stone", specular="0")
    top = {"type": "box", "size": f"{_TABLE_SIDE / 2} {_TABLE_SIDE / 2} 0.025", "pos": f"0 0 {TABLE_HEIGHT - 0.025}"}
    ElementTree.SubElement(world, "geom", {**top, **_VISUAL, "name": "table_top", "material": "stone"})
    _child(world, "geom[@name='floor']").attrib.update(rgba="0.36 0.39 0.44 1", size="8 8 8")
    _child(world, "camera[@name='agentview']").attrib.update(_AGENT_CAMERA)


def _stone_texture() -> np.ndarray:
    """Mottling at every scale and in every direction, which optical flow can follow from near and far."""
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(_TEXTURE_SIDE, 1 / _TEXTURE_SIDE)] * 2))
    # RandomState's output never changes between NumPy versions, so a policy always sees the table it was trained on.
    noise = np.random.RandomState(0).standard_normal((_TEXTURE_SIDE, _TEXTURE_SIDE))
    shade = np.fft.ifft2(np.fft.fft2(noise) * np.exp(-((frequency / 110) ** 2)) / (frequency + 14)).real
    colour = np.array([176, 164, 140]) + 24 * (shade / shade.std())[..., None]
    return colour.clip(0, 255).astype(np.uint8)
