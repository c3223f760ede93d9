"""How `robostage train tracks` labels."""

from dataclasses import dataclass

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.settings import Settings, setting
from robostage.train.tracks.calibration import Calibration
from robostage.train.tracks.columns import DEFAULT_WINDOW, PUBLISHED_WINDOW
from robostage.train.tracks.scenes import ANY_LIBERO_SCENE, SCENE_NAMES


@dataclass(frozen=True)
class TrackSettings(Settings):
    """With neither `scene` nor `calibration`, each episode must name its scene, as our recordings do."""

    scene: str | None = setting(
        None, f"Whose cameras took the frames: {', '.join(SCENE_NAMES)}, or libero to tell LIBERO's scenes apart."
    )
    calibration: Calibration | None = None
    state_column: str | None = setting(None, "The hand's position, axis-angle and fingers, if not of the usual name.")
    wrist_camera: str | None = setting(None, "The view in which the grid is tracked, if not of the usual name.")
    window: int = setting(
        DEFAULT_WINDOW,
        "Steps in the long targets; a chunk at speed s needs 15 s + 1.",
        at_least=PUBLISHED_WINDOW,
        at_most=256,
    )
    max_flow_error: float = setting(0.5, "Drop a point past this flow error, in pixels at size 256.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scene is not None and self.calibration is not None:
            raise SettingsError("Both --scene and --calibration were given.", "Give one of them.")
        if self.scene is not None and self.scene not in (known := (ANY_LIBERO_SCENE, *SCENE_NAMES)):
            raise SettingsError(f"There is no scene {self.scene!r}.", choices_hint(self.scene, known))
