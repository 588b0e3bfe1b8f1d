//! Keep marks: the labels and annotations that tell a deployment tool not to delete an object. Apply obeys them all.

use serde_json::Value;

use crate::{PRUNE_LABEL, json};

struct KeepMark {
    key: &'static str,
    value: &'static str,
    /// How a report names the mark, as a label and as an annotation.
    names: [&'static str; 2],
}

macro_rules! marks {
    ($($key:literal = $value:literal,)+) => {
        &[$(KeepMark {
            key: $key,
            value: $value,
            names: [concat!("its label ", $key, "=", $value), concat!("its annotation ", $key, "=", $value)],
        }),+]
    };
}

const MARKS: &[KeepMark] = marks![
    "objectset.rio.cattle.io/prune" = "false",
    "helm.sh/resource-policy" = "keep",
    "kustomize.toolkit.fluxcd.io/prune" = "disabled",
    "kustomize.toolkit.fluxcd.io/reconcile" = "disabled",
    "kustomize.toolkit.fluxcd.io/ssa" = "Ignore",
    "argocd.argoproj.io/sync-options" = "Prune=false",
    "argocd.argoproj.io/sync-options" = "Prune=confirm",
    "argocd.argoproj.io/sync-options" = "Delete=false",
    "argocd.argoproj.io/sync-options" = "Delete=confirm",
    "kapp.k14s.io/delete-strategy" = "orphan",
    "cli-utils.sigs.k8s.io/on-remove" = "keep",
    "client.lifecycle.config.k8s.io/deletion" = "detach",
];

/// Describes the keep mark on `object`, if it has one.
///
/// The tools differ in how strictly they read their marks, and the most lenient reading deletes the least. So any mark
/// may be a label or an annotation, and another tool's value may be in any case or an item of a list. Remuda's own mark
/// must match exactly, as in Go.
pub fn find(object: &Value) -> Option<&'static str> {
    MARKS.iter().find_map(|mark| {
        let has_value = |text: &str| match mark.key {
            PRUNE_LABEL => text == mark.value,
            _ => text.split(',').any(|item| item.trim().eq_ignore_ascii_case(mark.value)),
        };
        let texts = [json::label(object, mark.key), json::annotation(object, mark.key)];
        texts.into_iter().zip(mark.names).find(|(text, _)| text.is_some_and(has_value)).map(|(_, name)| name)
    })
}

/// Whether a label or an annotation with this key can keep an object.
pub(crate) fn is_key(key: &str) -> bool {
    MARKS.iter().any(|mark| mark.key == key)
}
