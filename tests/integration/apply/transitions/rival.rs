//! What another field manager adds between the two passes.

use std::fmt;

use fastrand::Rng;
use serde_json::{Value, json};

use super::case::Case;

/// Additions by path. A path is a JSON pointer, but names a list's item by its `name`.
pub struct Rival {
    fields: Vec<(String, Value)>,
    /// Each list, the item, and whether it goes in front.
    items: Vec<(String, Value, bool)>,
}

impl Rival {
    pub fn new(rng: &mut Rng, case: &Case) -> Self {
        // The server defaults several of these, so a value of the rival's must be told from a default.
        let spec = match case.kind {
            "Deployment" => json!({"replicas": 7, "progressDeadlineSeconds": 900, "revisionHistoryLimit": 4}),
            "StatefulSet" | "ReplicaSet" | "ReplicationController" => {
                json!({"replicas": 7, "minReadySeconds": 3})
            }
            "DaemonSet" => json!({"revisionHistoryLimit": 4, "minReadySeconds": 3}),
            "Job" => json!({"ttlSecondsAfterFinished": 60, "backoffLimit": 9}),
            "CronJob" => json!({"suspend": true, "failedJobsHistoryLimit": 9}),
            "Service" => json!({"publishNotReadyAddresses": true}),
            "Gadget" => json!({"note": "theirs", "mode": "Theirs"}),
            _ => json!({}),
        };
        let mut fields = under("/spec", spec);
        let mut items = Vec::new();
        // A Job's template is immutable.
        if let Some(template) = case.template().filter(|_| case.kind != "Job") {
            let pod = json!({"priorityClassName": "theirs", "schedulerName": "theirs", "serviceAccountName": "theirs"});
            fields.extend(under(&format!("{template}/spec"), pod));
            let app = json!({"workingDir": "/theirs", "imagePullPolicy": "Never"});
            fields.extend(under(&format!("{template}/spec/containers/app"), app));
            let lists = json!({
                "containers": {"name": "theirs", "image": "example.com/sidecar:latest"},
                "containers/app/env": {"name": "theirs", "value": "1"},
                "volumes": {"name": "theirs", "secret": {"secretName": "theirs"}},
            });
            let lists = under(&format!("{template}/spec"), lists);
            items.extend(lists.into_iter().map(|(path, item)| (path, item, rng.bool())));
        }
        // What a manifest names is not the rival's to keep. Neither is a list in which a name repeats.
        let manifests = [&case.first, &case.second];
        let names =
            |path: &str| manifests.iter().any(|manifest| find(&mut (*manifest).clone(), path).is_some());
        fields.retain(|(path, _)| {
            !names(path) && !names(&path.replace("AccountName", "Account")) && rng.bool()
        });
        items.retain(|(path, ..)| {
            !manifests.iter().any(|manifest| repeats_a_name(manifest, path)) && rng.bool()
        });
        fields.extend(under("/metadata", json!({"labels/theirs": "1", "annotations/theirs": "1"})));
        Self { fields, items }
    }

    /// Makes the additions to `object`.
    pub fn edit(&self, object: &mut Value) {
        for (path, value) in &self.fields {
            *slot(object, path) = value.clone();
        }
        for (path, item, in_front) in &self.items {
            let list = slot(object, path);
            let mut items = list.as_array().cloned().unwrap_or_default();
            items.insert(if *in_front { 0 } else { items.len() }, item.clone());
            *list = items.into();
        }
    }

    /// Adds to `fresh` what `stored` must have kept of the rival's work, which `edited` shows as it was stored.
    pub fn expect(&self, fresh: &mut Value, edited: &Value, stored: &Value) {
        for (path, value) in &self.fields {
            *slot(fresh, path) = value.clone();
            if let Some(mirror) = path.strip_suffix("Name").filter(|path| path.ends_with("/serviceAccount")) {
                *slot(fresh, mirror) = value.clone();
            }
        }
        for (path, ..) in &self.items {
            let item = find(&mut edited.clone(), &format!("{path}/theirs")).unwrap().take();
            // The item may stand anywhere among ours.
            let place = find(&mut stored.clone(), path).and_then(|list| position(list, "theirs"));
            let list = slot(fresh, path);
            let mut items = list.as_array().cloned().unwrap_or_default();
            items.insert(place.unwrap_or(0).min(items.len()), item);
            *list = items.into();
        }
    }
}

impl fmt::Display for Rival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the rival adds:")?;
        self.items.iter().try_for_each(|(path, ..)| write!(f, " {path}/theirs"))?;
        self.fields.iter().try_for_each(|(path, value)| write!(f, " {path}={value}"))
    }
}

fn under(parent: &str, fields: Value) -> Vec<(String, Value)> {
    fields
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, value)| (format!("{parent}/{name}"), value.clone()))
        .collect()
}

fn position(list: &Value, name: &str) -> Option<usize> {
    list.as_array()?.iter().position(|item| item["name"] == name)
}

fn find<'a>(object: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('/').skip(1).try_fold(object, |parent, step| match position(parent, step) {
        Some(index) => parent.get_mut(index),
        None => parent.get_mut(step),
    })
}

/// The field at `path`, which is added if it is missing.
fn slot<'a>(object: &'a mut Value, path: &str) -> &'a mut Value {
    let (parent, name) = path.rsplit_once('/').unwrap();
    &mut find(object, parent).unwrap()[name]
}

fn repeats_a_name(manifest: &Value, path: &str) -> bool {
    let list = find(&mut manifest.clone(), path).map(Value::take).unwrap_or_default();
    let mut items = list.as_array().into_iter().flatten().enumerate();
    items.any(|(index, item)| position(&list, item["name"].as_str().unwrap()) != Some(index))
}
