"""What differs between native DAGs and those written for Airflow. Code reads a setting, never the name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str = "aioflow"
    catchup: bool = True
    cron_covers_interval: bool = True
    delta_covers_interval: bool = True
    daily_by_default: bool = False
    batches_asset_events: bool = True
    max_active_tasks: int | None = None
    max_active_runs: int | None = None
    def_runner: str = "thread"
    poke_interval: float = 30
    sensors_tolerate_outages: bool = True
    file_sensor_root: str = ""
    on_interrupt: str = "rerun"
    skipping_branch_stores_result: bool = True
    bare_pull_reads_any_task: bool = True
    pull_keeps_gaps: bool = True
    xcom_as_in_airflow: bool = False
    """Dict keys become text, and Pydantic models and numpy numbers keep their classes."""
    xcom_is_plain_json: bool = False
    """A tuple in a list or a dict becomes a list, and keys that are not text are spelt as JSON spells them."""
    mapped_results_are_lazy: bool = False
    exit_zero_succeeds: bool = False
    legacy_context: bool = True
    positionals_may_shadow_context: bool = True
    empty_group_passes_edges: bool = False
    hooks_are_awaited_on_any_loop: bool = True
    pull_follows_own_index: bool = True
    renders_expanded_literals: bool = False
    blocks_enclose_every_task: bool = True
    mapped_tasks_skip_whole_ones: bool = True
    """Whether one instance, outside a mapped group, can skip all of another task."""
    mapped_tasks_skip_by_index: bool = False
    """If not, whether it skips its own index of a mapped child."""
    results_in_text_draw_edges: bool = True
    arguments_join_context: bool = False
    conf_overrides_params: bool = True
    last_success_is_lazy: bool = True
    """Whether `**context` gets proxies for the `prev_*_success` keys, which saves a read of the store."""
    keeps_blank_fields: bool = False
    """Whether a connection's empty fields are "", and not None."""
    inserts_text_into_sqlite: bool = False
    asset_run_type: str = "asset_triggered"
    checks_manual_dates: bool = False
    """Whether a logical date that is asked for must be within the DAG's dates, and have no run yet."""
    checks_undated_runs: bool = False
    """Whether a run with no logical date of its own is refused outside the DAG's dates too."""
    triggered_runs_look_manual: bool = False
    """Whether a run that a task triggers is named as a manual one is, and its date is always left in XCom."""
    backfill_ignores_earlier_runs: bool = False
    """Whether `depends_on_past` lets the first run of a backfill go."""
    pull_unwraps_one_instance: bool = False
    """Whether a pull from a mapped task that has one result gives that, and not a list of one."""
    no_mapped_results_are_none: bool = False
    """Whether the result of a mapped task whose instances stored nothing is None, and not empty."""
    awaited_groups_must_exist: bool = False
    """Whether `ExternalTaskSensor` fails for a missing task group even without `check_existence`."""
    past_delay_stores_true: bool = False
    """Whether a deferrable `TimeDeltaSensor` that need not wait leaves True in XCom."""
    postgres_reads_first_query: bool = False
    """Whether text with several statements gives the rows of the first, if that has any, and not the last's."""
    states_print_as_members: bool = False
    """Whether the states and run type in the context become text as `DagRunType.MANUAL`, and not as `manual`."""
    stores_external_run_ids: bool = False
    """Whether `ExternalTaskSensor` leaves the ids of the runs that ended its wait in XCom."""
    stores_lineage_in_xcom: bool = False
    """Whether Airflow would keep inlets and outlets in XCom. Here a pull of those is an error."""
    holds_changed_runs: bool = True
    """Whether a live run is held, and added tasks are passed over, where new code could repeat or bypass work."""
    has_steps: bool = True
    """Whether calling a `@task` inside a running task makes a step."""
    cancels_triggered_runs: bool = True
    """Whether cancelling a run cancels those that its tasks have triggered and wait for."""
    tries_start_afresh: bool = False
    """As if the file were run anew for each try: no top-level value is stale, or changed by an earlier try."""


NATIVE = Dialect()
AIRFLOW_2 = Dialect(
    name="airflow2",
    daily_by_default=True,
    max_active_tasks=16,
    max_active_runs=16,
    def_runner="process",
    poke_interval=60,
    sensors_tolerate_outages=False,
    file_sensor_root="/",
    on_interrupt="fail",
    pull_keeps_gaps=False,
    xcom_as_in_airflow=True,
    mapped_results_are_lazy=True,
    exit_zero_succeeds=True,
    positionals_may_shadow_context=False,
    hooks_are_awaited_on_any_loop=False,
    pull_follows_own_index=False,
    renders_expanded_literals=True,
    blocks_enclose_every_task=False,
    mapped_tasks_skip_whole_ones=False,
    mapped_tasks_skip_by_index=True,
    results_in_text_draw_edges=False,
    arguments_join_context=True,
    xcom_is_plain_json=True,
    last_success_is_lazy=False,
    keeps_blank_fields=True,
    inserts_text_into_sqlite=True,
    asset_run_type="dataset_triggered",
    checks_manual_dates=True,
    checks_undated_runs=True,
    triggered_runs_look_manual=True,
    backfill_ignores_earlier_runs=True,
    no_mapped_results_are_none=True,
    past_delay_stores_true=True,
    stores_lineage_in_xcom=True,
    holds_changed_runs=False,
    has_steps=False,
    cancels_triggered_runs=False,
    tries_start_afresh=True,
)
AIRFLOW_3 = replace(
    AIRFLOW_2,
    name="airflow3",
    catchup=False,
    cron_covers_interval=False,
    delta_covers_interval=False,
    xcom_is_plain_json=False,
    asset_run_type="asset_triggered",
    checks_undated_runs=False,
    daily_by_default=False,
    batches_asset_events=False,
    skipping_branch_stores_result=False,
    bare_pull_reads_any_task=False,
    pull_keeps_gaps=True,
    exit_zero_succeeds=False,
    legacy_context=False,
    pull_unwraps_one_instance=True,
    no_mapped_results_are_none=False,
    awaited_groups_must_exist=True,
    postgres_reads_first_query=True,
    states_print_as_members=True,
    stores_external_run_ids=True,
    stores_lineage_in_xcom=False,
    empty_group_passes_edges=True,
    mapped_tasks_skip_by_index=False,
)
