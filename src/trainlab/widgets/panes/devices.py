"""The Devices view, filtered to the strays or to a name."""

from collections.abc import Sequence

import ipywidgets

from trainlab.views import devices
from trainlab.widgets import controls
from trainlab.widgets.panes.pane import Pane


class DevicesPane(Pane):
    def build(self) -> Sequence[ipywidgets.Widget]:
        if not (self.facts.devices and self.facts.devices.tensors):
            return [self.picture]
        self._devices = devices.with_strays(self.facts.devices, self.facts)
        self._name = ipywidgets.Text(description="name contains")
        self._strays = ipywidgets.Checkbox(description="only strays", indent=False)
        self.activity.observe(self.draw, self._name, self._strays)
        return [
            controls.html(devices.overview(self._devices)),
            controls.row(self._name, self._strays),
            self.picture,
            controls.html(devices.meeting(self.facts)),
        ]

    def draw(self) -> None:
        if self.facts.devices and self.facts.devices.tensors:
            self.picture.value = devices.tree(
                self._devices, strays_only=self._strays.value, containing=self._name.value
            )
        else:
            self.picture.value = devices.picture(self.facts)
