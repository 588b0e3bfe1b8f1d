//! Keeps the settings of this node's Ksmtuned and NodeConfig as files.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Result, ensure};
use remuda_node_harvesterhci_v1beta1::{
    self as harvester, KsmdPhase, KsmdRun, Ksmtuned, KsmtunedController, KsmtunedMode, KsmtunedParameters,
    KsmtunedStatus, NodeConfig, NodeConfigController, NodeConfigStatus,
    generic::{ControllerExt, Object},
    prelude::*,
};

use super::{Agent, folder::Folder};

const KSMTUNED: &str = "ksmtuned.conf";
const TIMESYNCD: &str = "timesyncd.conf";
const LONGHORN: &str = "longhorn.conf";

pub fn register_ksmtuned(agent: &Agent, controller: &KsmtunedController) -> Result<()> {
    let agent = register_removal(agent, controller, &[KSMTUNED])?;
    harvester::register_ksmtuned_status_handler(
        controller,
        NoCondition,
        "ksm",
        async move |ksmtuned, status| {
            ready_for(&agent, &*ksmtuned)?;
            store(&agent.root, [(KSMTUNED, Some(ksmtuned_conf(&ksmtuned)))])?;
            let ksmd_phase = match ksmtuned.spec.run {
                KsmdRun::Stop => KsmdPhase::Stopped,
                KsmdRun::Run => KsmdPhase::Running,
                KsmdRun::Prune => KsmdPhase::Pruned,
            };
            Ok(KsmtunedStatus { ksmd_phase, ..status })
        },
    );
    Ok(())
}

pub fn register_node_config(agent: &Agent, controller: &NodeConfigController) -> Result<()> {
    let agent = register_removal(agent, controller, &[TIMESYNCD, LONGHORN])?;
    let applied = NodeConfigStatus::APPLIED;
    harvester::register_node_config_status_handler(
        controller,
        applied,
        "config",
        async move |config, status| {
            ready_for(&agent, &*config)?;
            store(&agent.root, [(TIMESYNCD, timesyncd_conf(&config)?), (LONGHORN, longhorn_conf(&config))])?;
            Ok(status)
        },
    );
    Ok(())
}

/// Holds the object that is named after the node, until `files` are removed.
fn register_removal<K: Object>(
    agent: &Agent,
    controller: &impl ControllerExt<K>,
    files: &'static [&str],
) -> Result<Arc<Agent>> {
    let (node, root) = (agent.node.clone(), agent.root.clone());
    let in_scope = move |object: &K| object.name_any() == node;
    controller.on_remove_scoped(agent.handler_name(), in_scope, async move |_, _| {
        store(&root, files.iter().map(|file| (*file, None)))?;
        Ok(None)
    })?;
    Ok(Arc::new(agent.clone()))
}

/// Files are written only for an object that is sure to have them removed.
fn ready_for(agent: &Agent, object: &impl Object) -> Result<(), HandlerError> {
    let ready = agent.holds(object) && object.meta().deletion_timestamp.is_none();
    if ready { Ok(()) } else { Err(HandlerError::skip()) }
}

/// Writes each file that has a text, and removes the others.
fn store<'a>(root: &Path, files: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = Folder::open(root, "settings")?;
    files.into_iter().try_for_each(|(name, text)| match text {
        Some(text) => folder.write(name, &text),
        None => folder.remove(name),
    })
}

fn ksmtuned_conf(ksmtuned: &Ksmtuned) -> String {
    let spec = &ksmtuned.spec;
    let choices = format!("run={:?}\nmode={:?}\n", spec.run, spec.mode).to_lowercase();
    let common =
        format!("{choices}thres_coef={}\nmerge_across_nodes={}\n", spec.thres_coef, spec.merge_across_nodes);
    let KsmtunedParameters { sleep_msec, boost, decay, min_pages, max_pages } = spec.ksmtuned_parameters;
    match spec.mode {
        KsmtunedMode::Standard | KsmtunedMode::High => common,
        KsmtunedMode::Customized => format!(
            "{common}sleep_msec={sleep_msec}\nboost={boost}\ndecay={decay}\nmin_pages={min_pages}\nmax_pages={max_pages}\n"
        ),
    }
}

fn timesyncd_conf(config: &NodeConfig) -> Result<Option<String>> {
    let servers: Vec<_> =
        config.spec.ntp_configs.iter().flat_map(|ntp| ntp.ntp_servers.split_whitespace()).collect();
    for server in &servers {
        let plain = server.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-_:%".contains(letter));
        ensure!(plain, "the NTP server {server:?} is no host name or address");
    }
    Ok((!servers.is_empty()).then(|| format!("[Time]\nNTP={}\n", servers.join(" "))))
}

fn longhorn_conf(config: &NodeConfig) -> Option<String> {
    let longhorn = config.spec.longhorn_config.as_ref()?;
    let (v2, pages) =
        (longhorn.enable_v2_data_engine.unwrap_or(false), longhorn.hugepages_to_allocate.unwrap_or(0));
    Some(format!("enable_v2_data_engine={v2}\nhugepages_to_allocate={pages}\n"))
}
