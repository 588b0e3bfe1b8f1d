//! [`ApiReference`]: lays out the Markdown reference of a set of CRDs. No I/O.

mod markdown;
mod validation;

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use markdown::{code, prose};
use serde_json::Value;
use validation::{names, rules_of, unquoted};

use super::{
    conditions::key_conditions,
    json::{ELEMENTS, INT_OR_STRING, SCHEMA, element_path, field_path, fields, list, text_of, versions},
};

/// A reference of CRDs for their users, which displays as one Markdown page.
///
/// Each served version of each kind gets its names, and a table of fields for each object in its schema.
///
/// ```
/// # use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
/// # fn write(crd: CustomResourceDefinition) -> std::io::Result<()> {
/// std::fs::write("api.md", remuda_operator::ApiReference::new([crd]).to_string())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct ApiReference {
    /// By group and kind.
    crds: BTreeMap<(String, String), CustomResourceDefinition>,
}

impl ApiReference {
    /// Describes `crds` as an install creates them. Of two CRDs for one kind, the later counts.
    pub fn new(crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Self {
        let by_kind = crds.into_iter().map(|mut crd| {
            key_conditions(&mut crd);
            ((crd.spec.group.clone(), crd.spec.names.kind.clone()), crd)
        });
        Self { crds: by_kind.collect() }
    }
}

impl fmt::Display for ApiReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut anchors = Anchors::default();
        let mut sections = Vec::new();
        // A CRD has only string keys, so serializing it cannot fail.
        let crds =
            Vec::from_iter(self.crds.values().map(|crd| serde_json::to_value(crd).unwrap_or_default()));
        for ((group, kind), crd) in self.crds.keys().zip(&crds) {
            for version in versions(crd).iter().filter(|version| version["served"] == true) {
                let api_version = format!("{group}/{}", version["name"].as_str().unwrap_or_default());
                let anchor = anchors.add(&format!("{kind} {api_version}"));
                sections.push(Section { kind, api_version, anchor, spec: &crd["spec"], version });
            }
        }
        writeln!(f, "# API reference\n")?;
        for Section { kind, api_version, anchor, .. } in &sections {
            writeln!(f, "- [{}](#{anchor}) in {}", prose(kind), code(api_version))?;
        }
        sections.iter().try_for_each(|section| section.write(f, &mut anchors))
    }
}

/// The part of the page for one version of one kind.
struct Section<'a> {
    kind: &'a str,
    api_version: String,
    anchor: String,
    spec: &'a Value,
    version: &'a Value,
}

/// An object in a schema, which has a table of its own.
struct Table<'a> {
    /// Empty for the whole object.
    path: String,
    anchor: String,
    schema: &'a Value,
}

impl Section<'_> {
    fn write(&self, f: &mut fmt::Formatter<'_>, anchors: &mut Anchors) -> fmt::Result {
        let Self { kind, api_version, anchor, spec, version } = self;
        let schema = &version["schema"][SCHEMA];
        writeln!(f, "\n<a id=\"{anchor}\"></a>\n\n## {} ({})\n", prose(kind), prose(api_version))?;
        if version["deprecated"] == true {
            let warning = version["deprecationWarning"].as_str().map(|text| format!(" {}", prose(text)));
            writeln!(f, "**This version is deprecated.**{}\n", warning.unwrap_or_default())?;
        }
        if let Some(description) = schema["description"].as_str() {
            writeln!(f, "{}\n", prose(description))?;
        }
        let subresources = fields(&version["subresources"]).map(|(name, _)| code(name));
        let facts = [
            ("Scope", prose(spec["scope"].as_str().unwrap_or_default())),
            ("Plural", unquoted(&spec["names"]["plural"])),
            ("Singular", spec["names"].get("singular").map(unquoted).unwrap_or_default()),
            ("Short names", names(&spec["names"]["shortNames"], ", ")),
            ("Categories", names(&spec["names"]["categories"], ", ")),
            ("Subresources", Vec::from_iter(subresources).join(", ")),
            ("Storage version", if version["storage"] == true { "yes" } else { "no" }.to_owned()),
            ("Validation", rules_of(schema).join("<br>")),
        ];
        for (label, text) in facts.iter().filter(|(_, text)| !text.is_empty()) {
            writeln!(f, "- {label}: {text}")?;
        }
        self.write_table(f, &Table { path: String::new(), anchor: anchor.clone(), schema }, anchors)
    }

    /// Writes the fields of `table`, and then the tables of the objects among them.
    fn write_table(
        &self,
        f: &mut fmt::Formatter<'_>,
        table: &Table<'_>,
        anchors: &mut Anchors,
    ) -> fmt::Result {
        let mut nested = Vec::new();
        if has_fields(table.schema) {
            writeln!(
                f,
                "\n| Field | Type | Required | Default | Validation | Description |\n|---|---|---|---|---|---|"
            )?;
        }
        for (name, field) in fields(&table.schema["properties"]) {
            let (mut path, mut schema) = (field_path(&table.path, name), field);
            let (mut type_name, mut rules) = (String::new(), rules_of(field));
            let mut description = field["description"].as_str();
            // A list or a map shares its row with its elements.
            while let Some(keyword) = ELEMENTS.into_iter().find(|keyword| schema[keyword].is_object()) {
                let (container, element) =
                    if keyword == "items" { ("list", "item") } else { ("map", "value") };
                (path, schema) = (element_path(&path, keyword), &schema[keyword]);
                type_name.push_str(&format!("{container} of "));
                rules.extend(rules_of(schema).iter().map(|rule| format!("Each {element}: {rule}")));
                description = description.or(schema["description"].as_str());
            }
            if has_fields(schema) {
                let anchor = anchors.add(&format!("{} {path}", self.anchor));
                type_name.push_str(&format!("[object](#{anchor})"));
                nested.push(Table { path, anchor, schema });
            } else if schema[INT_OR_STRING] == true {
                type_name.push_str("integer or string");
            } else {
                type_name.push_str(&prose(schema["type"].as_str().unwrap_or("any")));
            }
            let is_required = list(&table.schema["required"]).iter().any(|required| required == name);
            let cells = [
                code(name),
                type_name,
                if is_required { "yes" } else { "no" }.to_owned(),
                field.get("default").map(|value| code(&text_of(value))).unwrap_or_default(),
                rules.join("<br>"),
                prose(description.unwrap_or_default()),
            ];
            writeln!(f, "| {} |", cells.join(" | "))?;
        }
        let parent = if table.path.is_empty() { prose(self.kind) } else { code(&table.path) };
        for inner in &nested {
            writeln!(
                f,
                "\n<a id=\"{}\"></a>\n\n### {} {}\n",
                inner.anchor,
                prose(self.kind),
                code(&inner.path)
            )?;
            writeln!(f, "Part of [{parent}](#{}).", table.anchor)?;
            self.write_table(f, inner, anchors)?;
        }
        Ok(())
    }
}

fn has_fields(schema: &Value) -> bool {
    fields(&schema["properties"]).next().is_some()
}

/// The link targets on the page.
#[derive(Default)]
struct Anchors(HashSet<String>);

impl Anchors {
    /// A new target, made of the letters and digits in `title`.
    fn add(&mut self, title: &str) -> String {
        let words = title.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let plain = Vec::from_iter(words).join("-").to_ascii_lowercase();
        let (mut anchor, mut number) = (plain.clone(), 1);
        while !self.0.insert(anchor.clone()) {
            number += 1;
            anchor = format!("{plain}_{number}");
        }
        anchor
    }
}
