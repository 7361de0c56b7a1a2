"""The store: a database, and the queries on it, which are the same on every dialect."""

from collections.abc import Sequence

from aioflow.secrets.vault import Vault
from aioflow.store.database import Database, Step
from aioflow.store.queries.access import AccessQueries
from aioflow.store.queries.assets import AssetQueries
from aioflow.store.queries.attention import AttentionQueries
from aioflow.store.queries.backfills import BackfillQueries
from aioflow.store.queries.dags import DagQueries
from aioflow.store.queries.events import EventQueries
from aioflow.store.queries.history import HistoryQueries
from aioflow.store.queries.inbox import InboxQueries
from aioflow.store.queries.input_requests import InputRequestQueries
from aioflow.store.queries.instance_index import RunInstanceQueries
from aioflow.store.queries.limits import LimitQueries
from aioflow.store.queries.listings.dags import DagListing
from aioflow.store.queries.listings.instances import InstanceListing
from aioflow.store.queries.listings.requests import RequestListing
from aioflow.store.queries.listings.runs import RunListing
from aioflow.store.queries.listings.waits import WaitListing
from aioflow.store.queries.messages import MessageQueries, UpdateQueries
from aioflow.store.queries.meta import MetaQueries
from aioflow.store.queries.named_schedules import NamedScheduleQueries
from aioflow.store.queries.notes import NoteQueries
from aioflow.store.queries.partitions import PartitionQueries
from aioflow.store.queries.processes import ProcessQueries
from aioflow.store.queries.runs import RunQueries
from aioflow.store.queries.schedules import ScheduleQueries
from aioflow.store.queries.seen_files import SeenFileQueries
from aioflow.store.queries.settings import SettingQueries
from aioflow.store.queries.signals import SignalQueries
from aioflow.store.queries.steps import StepQueries
from aioflow.store.queries.tasks import TaskQueries
from aioflow.store.retry import retry_store
from aioflow.store.rows import RowCodec


class Store:
    def __init__(self, database: Database, vault: Vault) -> None:
        self.database = database
        codec = self.codec = RowCodec(vault)
        self.access = AccessQueries(database, codec)
        self.assets = AssetQueries(database, codec)
        self.attention = AttentionQueries(database, codec)
        self.backfills = BackfillQueries(database, codec)
        self.dags = DagQueries(database, codec)
        self.events = EventQueries(database, codec)
        self.history = HistoryQueries(self.dags)
        self.inbox = InboxQueries(database, codec)
        self.input_requests = InputRequestQueries(database, codec)
        self.limits = LimitQueries(database, codec)
        self.dag_list = DagListing(database, codec)
        self.instance_list = InstanceListing(database, codec)
        self.request_list = RequestListing(database, codec)
        self.run_list = RunListing(database, codec)
        self.waits = WaitListing(database, codec)
        self.steps = StepQueries(database, codec)
        self.messages = MessageQueries(database, codec)
        self.meta = MetaQueries(database, codec)
        self.named_schedules = NamedScheduleQueries(database, codec)
        self.notes = NoteQueries(database, codec)
        self.partitions = PartitionQueries(database, codec)
        self.processes = ProcessQueries(database, codec)
        self.run_instances = RunInstanceQueries(database, codec)
        self.runs = RunQueries(database, codec)
        self.schedules = ScheduleQueries(database, codec)
        self.seen_files = SeenFileQueries(database, codec)
        self.settings = SettingQueries(database, codec)
        self.signals = SignalQueries(database, codec)
        self.tasks = TaskQueries(database, codec)
        self.updates = UpdateQueries(database, codec)

    async def write_with_retry(self, steps: Sequence[Step]) -> None:
        """For a process that does not lead: wait out a held lock or an outage, which its caller cannot help."""
        await retry_store("the store cannot commit; trying again", self.database.write, steps)
