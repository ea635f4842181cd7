"""The contract suite's `Harness` for an OMERO dataset."""

from omero.rtypes import rstring

from integration.harness import Harness
from tests.integration.omero.lab import build_object, format_points


class OmeroHarness(Harness):
    def __init__(self, account, dataset_id=None, ids=None, **settings):
        self.account, self.dataset_id, self.ids, self._settings = account, dataset_id, ids, settings

    def with_account(self, account, **settings):
        return OmeroHarness(account, self.dataset_id, self.ids, **settings)

    def create(self, slides):
        self.dataset_id = self.account.create_container()
        self.ids = {
            slide.name: self.account.create_image(
                slide.name, slide.pixels, (slide.spacing_um, "MICROMETER"), self.dataset_id
            )
            for slide in slides
        }

    def connect(self):
        return self.account.connect(f"Dataset:{self.dataset_id}", **self._settings)

    def add_outline(self, slide, geometry, class_name):
        self.account.create_roi(
            self.ids[slide], build_object("Polygon", points=format_points(geometry), textValue=class_name)
        )

    def edit_prediction(self, slide, prediction, edit):
        roi = self.account.get_roi(prediction)
        if edit.geometry:
            roi.getShape(0).points = rstring(format_points(edit.geometry))
        if edit.class_name:
            roi.getShape(0).textValue = rstring(edit.class_name)
        if edit.name:
            roi.name = rstring(edit.name)
        if edit.description:
            roi.description = rstring(f"{roi.description.val}\n{edit.description}")
        self.account.save(roi)

    def delete_prediction(self, slide, prediction):
        self.account.delete("Roi", self.account.get_roi(prediction).id.val)

    def set_metadata(self, slide, key, value):
        self.account.set_values(self.ids[slide], {key: value})
