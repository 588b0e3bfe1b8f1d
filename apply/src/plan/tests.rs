mod keeping;
mod stages;

use std::sync::Arc;

use kube::core::{ApiResource, GroupVersionKind, ObjectMeta, Status};
use remuda_rest::{ErrorKind, Key, ResourceType};
use serde_json::{Value, json};

use super::{
    Step,
    capacity::{EarlyDeletes, PlannedWrite},
    children, patch, quota,
    removal::{self, LiveMember},
};
use crate::{
    CachedObject, Error, ObjectId, ObjectSet, PRUNE_LABEL,
    format::owner::Owner,
    memory::{Memory, SetMemory},
    observe::ObservedKind,
    options::{Options, ReferenceFlags},
    server::ListedObject,
    set::{Availability, Child, PassMode, Set},
};

fn resource(kind: &str) -> ResourceType {
    let is_namespaced = !matches!(kind, "Namespace" | "Node");
    ResourceType::new(ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind)), is_namespaced)
}

/// An object from `Kind namespace/name`.
fn object(name: &str, fields: Value) -> Value {
    let (kind, key) = name.split_once(' ').unwrap();
    let key: Key = key.parse().unwrap();
    let mut object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": key.name()}});
    json_patch::merge(&mut object, &json!({"metadata": {"namespace": key.namespace()}}));
    json_patch::merge(&mut object, &fields);
    object
}

fn named(names: &[&str]) -> Vec<Value> {
    names.iter().map(|name| object(name, json!({}))).collect()
}

/// A set, and the cluster that the planner is told about.
struct World {
    options: Options,
    shared: Memory,
    mode: PassMode,
    live: Vec<Value>,
}

impl World {
    fn new() -> Self {
        let options = Options { set_id: Some("set".into()), ..Options::default() };
        Self { options, shared: Memory::default(), mode: PassMode::Apply, live: Vec::new() }
    }

    fn owned(terminating: bool) -> Self {
        let mut meta: ObjectMeta = serde_json::from_value(json!({"uid": "owner"})).unwrap();
        meta.deletion_timestamp =
            serde_json::from_value(json!(terminating.then_some("2026-01-01T00:00:00Z"))).unwrap();
        let id = ObjectId { resource: resource("Pod"), key: Key::namespaced("home", "owner") };
        let mut world = Self::new();
        world.options.owner = Some(Arc::new(Owner::new(id, &meta)));
        world.options.reference = Some(ReferenceFlags { controller: true, block: false });
        world
    }

    fn set(&self) -> Set<'_> {
        Set::new(&self.options, &self.shared, self.mode).unwrap()
    }

    fn arrange(&self, desired: &[Value]) -> (ObjectSet, Vec<Child>, Vec<Error>) {
        let objects = ObjectSet::load(json!(desired).to_string()).unwrap();
        let entries = objects.entries().unwrap();
        let kinds =
            entries.iter().map(|entry| (&entry.gvk, Ok((resource(&entry.gvk.kind), Availability::Served))));
        let (children, refusals) = children::arrange(&self.set(), entries, kinds.collect());
        (objects, children, refusals)
    }

    /// Puts these into the cluster as an earlier pass would have.
    fn with(mut self, objects: &[Value]) -> Self {
        for child in self.arrange(objects).1 {
            let body = patch::with_record(&child, &mut self.set().desired(&child, None).unwrap());
            let mut live: Value = serde_json::from_str(body.get()).unwrap();
            json_patch::merge(
                &mut live,
                &json!({"metadata": {"uid": child.id.to_string(), "resourceVersion": "1"}}),
            );
            self.live.push(live);
        }
        self
    }

    fn found(&self) -> Vec<ObservedKind> {
        let found = |kind: &str| {
            let listed = self.live.iter().filter(|live| live["kind"] == kind).map(|live| {
                let listed = ListedObject::new(&resource(kind), live.to_string().into()).unwrap();
                (listed.key().clone(), Arc::new(listed) as _)
            });
            ObservedKind {
                resource: resource(kind),
                labelled: listed.collect(),
                cache: None,
                always_searched: None,
            }
        };
        ["Namespace", "ConfigMap", "Service", "Node"].map(found).into()
    }

    fn steps(&self, memory: &mut SetMemory, desired: &[Value]) -> Vec<String> {
        let (_, children, _) = self.arrange(desired);
        let steps = super::steps(&self.set(), memory, &children, &self.found()).unwrap();
        let describe = |(child, step): (&Child, Step)| match step {
            Step::Remember(remembered) => {
                memory.remember(child.memory_key, remembered);
                format!("remember {}", child.id)
            }
            Step::Create => format!("create {}", child.id),
            Step::Update(_) => format!("update {}", child.id),
            Step::Read { .. } => format!("read {}", child.id),
            Step::AfterInputs => format!("{} after its inputs", child.id),
            Step::Fail(error) => error.to_string(),
        };
        steps.into_iter().map(describe).collect()
    }

    fn to_delete(&self, desired: &[Value]) -> Vec<LiveMember> {
        let (objects, children, _) = self.arrange(desired);
        removal::undesired_members(&self.set(), objects.entries().unwrap(), &children, &self.found())
            .to_delete
    }

    fn due_names(&self, desired: &[Value]) -> Vec<String> {
        self.to_delete(desired).iter().map(|member| member.id.to_string()).collect()
    }
}

#[test]
fn namespaces_come_first_and_then_the_kinds_as_they_were_added() {
    let desired = named(&["Service a/s", "ConfigMap a/z", "Namespace a", "ConfigMap a/y", "Service a/s"]);
    assert_eq!(
        World::new().steps(&mut SetMemory::default(), &desired),
        ["create Namespace a", "create Service a/s", "create ConfigMap a/y", "create ConfigMap a/z"]
    );
}

#[test]
fn a_matching_child_is_read_once_and_then_needs_no_step_until_either_side_changes() {
    let desired = named(&["ConfigMap a/c"]);
    let mut world = World::new().with(&desired);
    let memory = &mut SetMemory::default();
    assert_eq!(world.steps(memory, &desired), ["remember ConfigMap a/c"]);
    assert!(world.steps(memory, &desired).is_empty());
    assert_eq!(
        world.steps(memory, &[object("ConfigMap a/c", json!({"data": {"a": "1"}}))]),
        ["update ConfigMap a/c"]
    );
    world.live[0]["metadata"]["resourceVersion"] = "2".into();
    assert_eq!(world.steps(memory, &desired), ["remember ConfigMap a/c"]);
    world.mode = PassMode::DryRun;
    assert_eq!(world.steps(memory, &desired), ["update ConfigMap a/c"]);
}

#[test]
fn a_child_outside_the_searched_namespace_is_read_first() {
    let mut world = World::new();
    world.options.lister_namespace = Some("a".into());
    let steps = world.steps(&mut SetMemory::default(), &named(&["ConfigMap a/c", "ConfigMap b/c"]));
    assert_eq!(steps, ["create ConfigMap a/c", "read ConfigMap b/c"]);
}

#[test]
fn a_child_is_not_moved_out_of_default_by_accident() {
    let world = World::owned(false).with(&named(&["ConfigMap default/c"]));
    let (_, children, _) = world.arrange(&named(&["ConfigMap c"]));
    assert_eq!(children[0].id.key.as_str(), "home/c");
    let refused = super::steps(&world.set(), &SetMemory::default(), &children, &world.found());
    assert!(matches!(refused, Err(Error::MemberInDefault(_))));
}

#[test]
fn a_namespace_goes_last_and_only_if_nothing_in_it_stays() {
    let protected = object("ConfigMap b/kept", json!({"metadata": {"labels": {PRUNE_LABEL: "false"}}}));
    let objects =
        named(&["Namespace a", "Namespace b", "Namespace c", "ConfigMap a/old", "ConfigMap c/wanted"]);
    let world = World::new().with(&objects).with(&[protected]);
    assert_eq!(world.due_names(&objects[4..]), ["ConfigMap a/old", "Namespace a"]);
}

#[test]
fn an_object_that_is_refused_is_not_due_to_go() {
    let objects = named(&["ConfigMap a/c", "ConfigMap b/c"]);
    let mut world = World::new().with(&objects);
    world.options.only_namespace = Some("a".into());
    assert!(matches!(world.arrange(&objects).2[..], [Error::CrossNamespace { .. }]));
    assert_eq!(world.due_names(&objects[1..]), ["ConfigMap a/c"]);
}

#[test]
fn a_terminating_owners_cleanup_leaves_what_refers_to_it_and_what_was_orphaned() {
    let mut world =
        World::owned(true).with(&named(&["ConfigMap home/near", "ConfigMap home/orphan", "Node far"]));
    world.live[1]["metadata"]["ownerReferences"] = json!([]);
    world.mode = PassMode::CleanUp;
    assert_eq!(world.due_names(&[]), ["Node far"]);
}

fn planned(world: &World, desired: Value) -> PlannedWrite {
    PlannedWrite { id: world.arrange(std::slice::from_ref(&desired)).1.remove(0).id, desired, own: None }
}

#[test]
fn a_node_port_is_given_to_one_child_and_only_where_it_would_be_valid() {
    let service = |name: &str, kind: &str, ports: &[u16]| {
        let ports: Vec<_> = ports.iter().map(|port| json!({"nodePort": port})).collect();
        object(&format!("Service a/{name}"), json!({"spec": {"type": kind, "ports": ports}}))
    };
    let world = World::new().with(&[service("idle", "NodePort", &[1]), service("old", "NodePort", &[2])]);
    let to_delete = world.to_delete(&[]);
    let ports_left = |early: &mut EarlyDeletes<'_>, desired| {
        let planned = planned(&world, desired);
        let left = early.reserve(&planned).0.to_string().matches("nodePort").count();
        early.admitted.push(planned);
        left
    };
    assert_eq!(ports_left(&mut EarlyDeletes::new(&to_delete), service("new", "ClusterIP", &[2])), 1);
    assert_eq!(ports_left(&mut EarlyDeletes::new(&to_delete), service("new", "NodePort", &[2, 2])), 1);
    let mut early = EarlyDeletes::new(&to_delete);
    assert_eq!(ports_left(&mut early, service("new", "NodePort", &[2])), 0);
    assert_eq!(ports_left(&mut early, service("twin", "NodePort", &[2])), 1);
    assert_eq!(early.selected, [1]);
}

#[test]
fn as_few_members_go_as_fit_each_child_into_every_quota() {
    let world = World::new().with(&named(&["Service a/one", "Service a/two", "Service elsewhere/three"]));
    let to_delete = world.to_delete(&[]);
    let text = "forbidden: exceeded quota: q, requested: services=1, used: services=2, limited: services=2";
    let refusal = Status::failure(text, "Forbidden").with_code(403).boxed();
    let refusal = remuda_rest::Error::new("", ErrorKind::Refused(refusal));
    let fits = |early: &mut EarlyDeletes<'_>, spec: Value, quotas: Option<&[Value]>| {
        let planned = planned(&world, object("Service a/new", json!({"spec": spec})));
        let fits =
            early.fit(&planned, &quota::limits(&planned.id.resource, &planned.desired, &refusal, quotas));
        early.admitted.push(planned);
        fits.then_some(early.selected.len())
    };
    let mut early = EarlyDeletes::new(&to_delete);
    assert_eq!([(); 3].map(|()| fits(&mut early, json!({}), None)), [Some(1), Some(2), None]);

    let balancers = |hard: &str| [json!({"status": {"hard": {"services.loadbalancers": hard}}})];
    let balanced = |quotas| fits(&mut EarlyDeletes::new(&to_delete), json!({"type": "LoadBalancer"}), quotas);
    let (none, one) = (balancers("0"), balancers("1"));
    assert_eq!([balanced(Some(&one)), balanced(Some(&none)), balanced(None)], [Some(1), None, None]);
}
