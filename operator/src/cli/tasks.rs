//! Applies the usual flags to an operator, and does what they ask for in place of running it.

use std::{
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use super::{AnyError, Setup, flags::PreviewFormat};
use crate::{
    ApiReference, Error, Operator,
    error::InvalidFlags,
    webhooks::{DEFAULT_OVERLAP, withdraw},
};

/// A flag that is not given leaves the program's own setting as it is.
pub(super) fn configure(mut operator: Operator, setup: &Setup) -> Result<Operator, Error> {
    let flags = &setup.flags;
    if flags.leader_elect.is_some() || flags.shard.is_some() {
        operator = operator.leader_election(flags.leader_elect.clone()).sharding(flags.shard.clone());
    }
    if flags.remove_finalizers {
        return Ok(operator);
    }
    #[cfg(feature = "secure-metrics")]
    if let Some(address) = &flags.metrics_listen {
        let server = crate::MetricsServer::new(address);
        operator = operator.metrics_server(
            flags.metrics_certificates.iter().fold(server, |it, folder| it.certificate_folder(folder)),
        )?;
    }
    match flags.listen.as_deref() {
        Some(address) => operator.listen(address),
        None if operator.has_address() => Ok(operator),
        None if setup.home.is_some() => operator.listen(":8080"),
        None if flags.image.is_some() || flags.write_chart.is_some() => {
            Err(InvalidFlags("the Deployment's probes need --listen, such as --listen :8080".to_owned())
                .into())
        }
        None => Ok(operator),
    }
}

pub(super) async fn perform(
    operator: Operator,
    setup: Setup,
    deployed_args: Vec<OsString>,
    version: Option<&str>,
) -> Result<ExitCode, AnyError> {
    let Setup { flags, account, crds, webhooks, edits, .. } = setup;
    if let Some(format) = flags.preview {
        let preview = operator.preview_with(&crds).await?;
        match format {
            PreviewFormat::Summary => print(&preview)?,
            PreviewFormat::Full => print(format_args!("{preview:#}"))?,
            PreviewFormat::Json => print(serde_json::to_string_pretty(&preview)? + "\n")?,
        }
        return Ok((preview.outcome() as u8).into());
    } else if flags.remove_finalizers {
        let factory = &operator.factory;
        if let Some(name) = webhooks {
            withdraw(factory.rest(), &name, DEFAULT_OVERLAP).await?;
        }
        print(format_args!("removed the finalizers of {} objects\n", factory.remove_finalizers().await?))?;
    } else if flags.print_reference {
        print(ApiReference::new(operator.shipped_crds(&crds)?))?;
    } else if flags.print_crd {
        let documents = operator.shipped_crds(&crds)?.into_iter().map(|crd| serde_saphyr::to_string(&crd));
        print(documents.collect::<Result<Vec<_>, _>>()?.join("---\n"))?;
    } else {
        let deploy =
            account.image(flags.image).args(deployed_args).crds(crds).network_policy(flags.network_policy);
        let mut manifests = operator.manifests(&deploy)?;
        edits.into_iter().try_for_each(|edit| edit(&mut manifests))?;
        match flags.write_chart {
            Some(folder) => {
                let version = version
                    .ok_or("a chart needs the program's version; add #[command(version)] to its flags")?;
                manifests.write_chart(folder, version)?;
            }
            None => print(manifests)?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Unlike `print!`, this does not panic at a closed pipe.
fn print(text: impl Display) -> io::Result<()> {
    io::stdout().write_all(text.to_string().as_bytes())
}
