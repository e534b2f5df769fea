"""Arguments and options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dicomnode.choices import Sampler
from dicomnode.dicom.motion_management import Technique
from dicomnode.node.config import Config, load_config
from dicomnode.pipelines.settings import Device, InputState, Similarity

if TYPE_CHECKING:
    from dicomnode.node.catalog import Catalog

Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="DICOM files, folders and zip files, in any order.")]
Out = Annotated[Path, Option(metavar="DIR", help="A new folder for dicom/, summary.json and report.html.")]
OnDevice = Annotated[Device, Option(help="Where to compute. auto takes a GPU if there is one.")]
Seed = Annotated[int, Option(help="Of the random numbers.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Points = Annotated[Path | None, Option(metavar="CSV", help="Points (columns x,y,z in mm) to carry into points.csv.")]
AllowIncomplete = Annotated[bool, Option("--allow-incomplete", help="Accept missing end slices, or a doubtful link.")]
CbctSource = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Take CT series with this station or model name as CBCTs. Repeatable."),
]
Diaphragm = Annotated[
    float | None, Option(help="The dome's excursion from exhale to inhale. Default: the population's median.")
]
Surface = Annotated[
    float | None, Option(help="Instead: the mean rise of the chest's skin, 0 to about 3.5. A marker shows much more.")
]
PerSurface = Annotated[
    float | None, Option(help="Your calibration of --surface-mm. Default: the ratio in the model's training set.")
]
Trace = Annotated[
    Path | None, Option(metavar="FILE", help="A breathing trace (.vxp or CSV): the cycle's shape, not its depth.")
]
Breathing = Annotated[
    Technique | None, Option(help="How the patient breathes during treatment. Default: what the objects say, or free.")
]
Model = Annotated[str, Option(metavar="NAME|FILE", help="The motion model: network, population, or one from `train`.")]
State = Annotated[
    InputState | None,
    Option(help="The CT's breathing state. Default: from a gated series' description, or mid."),
]
Fractions = Annotated[int | None, Option(help="Fractions planned, where no RTPLAN says.")]
Delivered = Annotated[int | None, Option(help="Fractions delivered so far, where no records say.")]
Metrics = Annotated[
    list[str] | None,
    Option("--metric", metavar="NAME", help="One more metric, such as D90%, D2cc, V20Gy or V95%[cc]. Repeatable."),
]
Goals = Annotated[
    Path | None, Option(metavar="FILE", help="Clinical goals to judge, one a line: Parotid_L Dmean < 26 Gy.")
]
PrescriptionGy = Annotated[
    float | None, Option(help="What a dose in percent is of. Default: the plan's, if it states one.")
]
Samples = Annotated[int, Option(help="Posterior samples of each registration.")]
WithSampler = Annotated[
    Sampler, Option(help="laplace is quick and unchecked. random-walk is the paper's, and needs a coarse --mesh-mm.")
]
WithSimilarity = Annotated[Similarity, Option(help="ssd is the paper's squared differences, which shading defeats.")]
MeshMm = Annotated[
    float | None, Option(help="The edge of the mesh's cubes. Default: from the field of view, 8 or more.")
]
ConfigFile = Annotated[
    Path | None,
    Option("--config", metavar="FILE", envvar="DICOMNODE_CONFIG", help="The node's configuration, in TOML."),
]
DataDir = Annotated[Path | None, Option(metavar="DIR", help="The node's data. Default: ~/.local/share/dicomnode.")]
PatientId = Annotated[str, Argument(metavar="PATIENT_ID", help="Exactly as in their DICOM objects.")]
CaseId = Annotated[str, Argument(metavar="CASE", help="As `status` lists it.")]


def node_at(config: Path | None, data_dir: Path | None) -> tuple[Config, "Catalog"]:
    from dicomnode.node.catalog import Catalog

    configuration = load_config(config, data_dir=data_dir)
    return configuration, Catalog(configuration.folder, database=configuration.database)
