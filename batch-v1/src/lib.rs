//! Controllers for the API group batch/v1. Start with [`new`].

pub use k8s_openapi::api::batch::v1::{CronJob, CronJobStatus, Job, JobStatus};
pub use remuda_generic as generic;

generic::api_group! {
    cron_job: CronJob { status: CronJobStatus },
    job: Job { status: JobStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
