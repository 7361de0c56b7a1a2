"""Operators. Each is imported when it is first named."""

from typing import TYPE_CHECKING

from aioflow.model.support.lazy_exports import lazy_exports

# `X as X` exports a name for type checkers.
if TYPE_CHECKING:
    # isort: off
    from aioflow.model.operator import BaseOperator as BaseOperator
    from aioflow.operators.bash import BashOperator as BashOperator
    from aioflow.operators.branch import (
        BaseBranchOperator as BaseBranchOperator,
        BranchDateTimeOperator as BranchDateTimeOperator,
        BranchDayOfWeekOperator as BranchDayOfWeekOperator,
        LatestOnlyOperator as LatestOnlyOperator,
        SkipMixin as SkipMixin,
        WeekDay as WeekDay,
    )
    from aioflow.operators.email import EmailOperator as EmailOperator, SmtpNotifier as SmtpNotifier
    from aioflow.operators.empty import EmptyOperator as EmptyOperator
    from aioflow.operators.hitl import (
        ApprovalOperator as ApprovalOperator,
        HITLBranchOperator as HITLBranchOperator,
        HITLEntryOperator as HITLEntryOperator,
        HITLOperator as HITLOperator,
        request_input as request_input,
        wait_for_input as wait_for_input,
    )
    from aioflow.operators.http import HttpOperator as HttpOperator, SimpleHttpOperator as SimpleHttpOperator
    from aioflow.operators.kubernetes import KubernetesPodOperator as KubernetesPodOperator
    from aioflow.operators.python import (
        BranchPythonOperator as BranchPythonOperator,
        PythonOperator as PythonOperator,
        ShortCircuitOperator as ShortCircuitOperator,
    )
    from aioflow.operators.s3 import (
        LocalFilesystemToS3Operator as LocalFilesystemToS3Operator,
        S3CopyObjectOperator as S3CopyObjectOperator,
        S3CreateBucketOperator as S3CreateBucketOperator,
        S3CreateObjectOperator as S3CreateObjectOperator,
        S3DeleteBucketOperator as S3DeleteBucketOperator,
        S3DeleteBucketTaggingOperator as S3DeleteBucketTaggingOperator,
        S3DeleteObjectsOperator as S3DeleteObjectsOperator,
        S3FileTransformOperator as S3FileTransformOperator,
        S3GetBucketTaggingOperator as S3GetBucketTaggingOperator,
        S3ListOperator as S3ListOperator,
        S3ListPrefixesOperator as S3ListPrefixesOperator,
        S3PutBucketTaggingOperator as S3PutBucketTaggingOperator,
        S3ReadObjectOperator as S3ReadObjectOperator,
    )
    from aioflow.operators.slack import (
        SlackAPIOperator as SlackAPIOperator,
        SlackAPIPostOperator as SlackAPIPostOperator,
        SlackNotifier as SlackNotifier,
        SlackWebhookNotifier as SlackWebhookNotifier,
        SlackWebhookOperator as SlackWebhookOperator,
    )
    from aioflow.operators.snowflake import (
        CopyFromExternalStageToSnowflakeOperator as CopyFromExternalStageToSnowflakeOperator,
        S3ToSnowflakeOperator as S3ToSnowflakeOperator,
        SnowflakeCheckOperator as SnowflakeCheckOperator,
        SnowflakeIntervalCheckOperator as SnowflakeIntervalCheckOperator,
        SnowflakeOperator as SnowflakeOperator,
        SnowflakeValueCheckOperator as SnowflakeValueCheckOperator,
    )
    from aioflow.operators.spark import SparkSubmitOperator as SparkSubmitOperator
    from aioflow.operators.sql import (
        BaseSQLOperator as BaseSQLOperator,
        BranchSQLOperator as BranchSQLOperator,
        MsSqlOperator as MsSqlOperator,
        MySqlOperator as MySqlOperator,
        PostgresOperator as PostgresOperator,
        SQLExecuteQueryOperator as SQLExecuteQueryOperator,
        SqliteOperator as SqliteOperator,
    )
    from aioflow.operators.sql_checks import (
        SQLCheckOperator as SQLCheckOperator,
        SQLColumnCheckOperator as SQLColumnCheckOperator,
        SQLIntervalCheckOperator as SQLIntervalCheckOperator,
        SQLTableCheckOperator as SQLTableCheckOperator,
        SQLThresholdCheckOperator as SQLThresholdCheckOperator,
        SQLValueCheckOperator as SQLValueCheckOperator,
    )
    from aioflow.operators.subdag import SubDagOperator as SubDagOperator
    from aioflow.operators.trigger_dagrun import TriggerDagRunOperator as TriggerDagRunOperator
    from aioflow.operators.virtualenv import (
        BranchExternalPythonOperator as BranchExternalPythonOperator,
        BranchPythonVirtualenvOperator as BranchPythonVirtualenvOperator,
        ExternalPythonOperator as ExternalPythonOperator,
        PythonVirtualenvOperator as PythonVirtualenvOperator,
    )

else:
    __getattr__ = lazy_exports()
