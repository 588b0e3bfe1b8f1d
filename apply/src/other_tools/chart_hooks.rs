//! Reads the hook annotations of Helm and Argo CD, which say at which point of a release an object is applied.

use serde_json::Value;

use crate::json;

/// When an object is written, relative to the others between the same two calls of `then`. A number is a hook's weight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Before(i32),
    Main,
    After(i32),
    /// The object is a hook for an uninstall, so only a teardown writes it.
    BeforeDeletion(i32),
    AfterDeletion(i32),
    /// The object is a hook for a test, a rollback or a failure, or for an event that is not known here.
    Never,
}

type PhaseOfWeight = fn(i32) -> Phase;

struct Tool {
    annotation: &'static str,
    weight: &'static str,
    /// The first of these events that a hook names decides its phase. Install events come first, so they always run.
    events: &'static [(&'static str, PhaseOfWeight)],
}

const HELM: Tool = Tool {
    annotation: "helm.sh/hook",
    weight: "helm.sh/hook-weight",
    events: &[
        ("crd-install", Phase::Before),
        ("pre-install", Phase::Before),
        ("post-install", Phase::After),
        ("pre-upgrade", Phase::Before),
        ("post-upgrade", Phase::After),
        ("pre-delete", Phase::BeforeDeletion),
        ("post-delete", Phase::AfterDeletion),
    ],
};

const ARGO_CD: Tool = Tool {
    annotation: "argocd.argoproj.io/hook",
    weight: "argocd.argoproj.io/sync-wave",
    events: &[
        ("PreSync", Phase::Before),
        ("Sync", |_| Phase::Main),
        ("PostSync", Phase::After),
        ("PreDelete", Phase::BeforeDeletion),
        ("PostDelete", Phase::AfterDeletion),
    ],
};

/// The parsed hook annotation of one object.
pub(crate) struct ChartHook<'a> {
    tool: &'static Tool,
    events: &'a str,
    weight: i32,
}

impl<'a> ChartHook<'a> {
    /// `annotation` looks up an annotation of the object. If both tools' annotations are there, Helm's decides.
    pub fn find(annotation: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        [&HELM, &ARGO_CD].into_iter().find_map(|tool| {
            let events = annotation(tool.annotation).filter(|events| !events.trim().is_empty())?;
            let weight = annotation(tool.weight).and_then(|text| text.trim().parse().ok()).unwrap_or(0);
            Some(Self { tool, events, weight })
        })
    }

    pub fn of(object: &'a Value) -> Option<Self> {
        Self::find(|key| json::annotation(object, key))
    }

    fn names(&self, event: &str) -> bool {
        self.events.split(',').any(|named| named.trim().eq_ignore_ascii_case(event))
    }

    pub fn phase(&self) -> Phase {
        let found = self.tool.events.iter().find(|(event, _)| self.names(event));
        found.map_or(Phase::Never, |(_, phase)| phase(self.weight))
    }

    /// Whether Helm would write the object at the install, and never at an upgrade.
    pub fn is_only_for_install(&self) -> bool {
        ["pre-install", "post-install"].iter().any(|event| self.names(event))
            && !["pre-upgrade", "post-upgrade"].iter().any(|event| self.names(event))
    }
}

impl std::fmt::Display for ChartHook<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {:?}", self.tool.annotation, self.events)
    }
}

impl Phase {
    /// Whether an install or an upgrade writes the object.
    pub fn is_installed(self) -> bool {
        matches!(self, Self::Before(_) | Self::Main | Self::After(_))
    }
}
