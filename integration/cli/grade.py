"""The `slidegrade grade` command."""

from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

import click

from integration.access import Access
from integration.cli.options import (
    add_target_options,
    cluster_option,
    json_option,
    model_option,
    mpp_option,
    results_option,
)

if TYPE_CHECKING:
    from integration.targets import Selection


class _ModelParamType(click.types.StringParamType):
    def get_missing_message(self, param: click.Parameter, ctx: click.Context | None = None) -> str:
        from grading import plugins

        return f"Give a bundle's path, or one of: {', '.join(plugins.list_names('models'))}"


@click.command("grade")
@model_option("--model", required=True, type=_ModelParamType(), help="A model's name or a bundle's path.")
@results_option
@click.option("--within", metavar="CLASS", help="Grade only inside annotations of this class.")
@mpp_option
@click.option("--tiles", is_flag=True, help="Also write each tile into QuPath, for its measurement maps.")
@click.option("--dry-run", is_flag=True, help="Grade and show the result, but write nothing.")
@click.option(
    "--files-only", is_flag=True, help="Write the result directories, but nothing into QuPath or OMERO."
)
@click.option("--force", is_flag=True, help="Also grade slides that already have this result.")
@cluster_option
@json_option(help="Print one line of JSON for each slide.")
@add_target_options
def run_grade(
    targets: tuple[str, ...],
    selection: "Selection",
    access: Access,
    model: str,
    cluster: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Grade slides and write regions, figures and a label back.

    TARGET is a slide, a directory, a .qpproj, or omero://HOST[:PORT]/Dataset:51 (also Image, Project, Tag, Group).
    """
    from grading.inference.prediction import resolve_model
    from integration.cli.display import BatchDisplay, print_summary
    from integration.jobs.batch import grade_targets, run_batch_locally
    from integration.jobs.cluster import Cluster
    from integration.jobs.slide_job import GradingOptions

    with (
        closing(BatchDisplay(as_json)) as display,
        closing(Cluster(cluster)) if cluster else nullcontext() as dask_cluster,
    ):
        results = grade_targets(
            targets,
            resolve_model(model),
            GradingOptions(**options),
            selection,
            access,
            display,
            dask_cluster.run_batch if dask_cluster else run_batch_locally,
        )
    if not as_json:
        print_summary(results)
        for table_path in display.table_paths:
            click.echo(f"Reports and {table_path.name}: {table_path.parent}")
        if options["dry_run"]:
            click.echo("This was a dry run: nothing was written.")
    if any(result.is_error for result in results):
        raise click.exceptions.Exit(1)
