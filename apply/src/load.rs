//! Reads an object set from a file's contents.

use kube::api::DynamicObject;
use serde_json::{Value, value::RawValue};
use serde_saphyr::Spanned;

use crate::{ObjectSet, json, object_set::Entry};

const LARGEST_INPUT: usize = 256 << 20;
const DEEPEST_NESTING: usize = 64;
const MOST_NODES: usize = 20_000_000;
const MOST_REPEATED_NODES: usize = 200_000;
const MOST_DOCUMENTS: usize = 1_000_000;

/// A fault in a manifest. It never quotes the text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("document {document}, line {line}: {problem}")]
#[non_exhaustive]
pub struct LoadError {
    /// Counts from 1, and skips empty documents.
    pub document: usize,
    /// The line of the input, from 1: that of a syntax error, or else where the document starts.
    pub line: u64,
    /// What is wrong.
    pub problem: String,
}

/// A line, with the document that starts there or the syntax error on it.
type Document = (u64, Result<Value, String>);

impl ObjectSet {
    /// Reads YAML or JSON: any number of documents, each an object, a `List` or an array of objects.
    ///
    /// Plain scalars mean what they mean to kubectl, so `yes` is a boolean and `0644` is octal. The input may
    /// be up to 256 MiB long, and 64 levels deep (128 for JSON).
    ///
    /// ```
    /// let set = remuda_apply::ObjectSet::load("{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}")?;
    /// assert_eq!(set.len(), 1);
    /// # Ok::<(), remuda_apply::LoadError>(())
    /// ```
    #[doc(alias = "ToObjects", alias = "from_yaml", alias = "from_json")]
    pub fn load(manifest: impl AsRef<[u8]>) -> Result<Self, LoadError> {
        let manifest = manifest.as_ref();
        if manifest.len() > LARGEST_INPUT {
            return Err(LoadError { document: 1, line: 1, problem: "the input is over 256 MiB".to_owned() });
        }
        let mut set = Self::new();
        let documents = json_documents(manifest).unwrap_or_else(|| yaml_documents(manifest));
        for (at, (line, document)) in documents.into_iter().enumerate() {
            document.and_then(|document| set.add_document(document)).map_err(|problem| LoadError {
                document: at + 1,
                line,
                problem,
            })?;
        }
        Ok(set)
    }

    fn add_document(&mut self, mut document: Value) -> Result<(), String> {
        let kind = document["kind"].as_str().unwrap_or_default().to_owned();
        // A custom kind may end in "List" and have items too, but then it has a name.
        let listed = kind.strip_suffix("List").filter(|_| json::meta(&document, "name").is_empty());
        let items = match (listed, &mut document) {
            (_, Value::Array(items)) => std::mem::take(items),
            (Some(_), Value::Object(list)) => match list.remove("items") {
                Some(Value::Array(items)) => items,
                Some(Value::Null) => Vec::new(),
                _ => return Err(format!("a {kind} needs a list named items")),
            },
            (None, Value::Object(fields))
                if fields.contains_key("items") && !fields.contains_key("metadata") =>
            {
                return Err(format!("it has items, but its kind is {kind:?} and not \"List\""));
            }
            _ => return self.add_object(document),
        };
        for (at, mut item) in items.into_iter().enumerate() {
            // The server leaves the kind out of the items of a list of one kind.
            if let (Some(kind), Value::Object(fields)) = (listed.filter(|kind| !kind.is_empty()), &mut item) {
                fields.entry("kind").or_insert_with(|| kind.into());
                fields.entry("apiVersion").or_insert_with(|| document["apiVersion"].clone());
            }
            self.add_document(item).map_err(|problem| format!("item {}: {problem}", at + 1))?;
        }
        Ok(())
    }

    fn add_object(&mut self, object: Value) -> Result<(), String> {
        if !object.is_object() {
            return Err("it is not a Kubernetes object".to_owned());
        }
        for (field, pointer) in
            [("apiVersion", "/apiVersion"), ("kind", "/kind"), ("metadata.name", "/metadata/name")]
        {
            match object.pointer(pointer) {
                Some(Value::String(text)) if !text.is_empty() => {}
                None | Some(Value::Null | Value::String(_)) => return Err(format!("{field} is missing")),
                Some(_) => return Err(format!("{field} is not a string; put it in quotes")),
            }
        }
        let object: DynamicObject =
            remuda_rest::decode(object.to_string().as_bytes()).map_err(|error| error.to_string())?;
        self.push(Entry::of(&object).map_err(|(_, problem)| problem)?);
        Ok(())
    }
}

/// JSON values that follow each other with no `---` between them are not YAML.
fn json_documents(manifest: &[u8]) -> Option<Vec<Document>> {
    let manifest = manifest.strip_prefix("\u{feff}".as_bytes()).unwrap_or(manifest);
    let mut stream = serde_json::Deserializer::from_slice(manifest).into_iter::<&RawValue>();
    let (mut documents, mut line, mut counted) = (Vec::new(), 1, 0);
    while let Some(raw) = stream.next() {
        let text = raw.ok()?.get();
        let start = stream.byte_offset() - text.len();
        line += manifest[counted..start].iter().filter(|byte| **byte == b'\n').count() as u64;
        counted = start;
        if text != "null" {
            documents.push((line, serde_json::from_str(text).map_err(|error| error.to_string())));
        }
    }
    Some(documents)
}

fn yaml_documents(mut manifest: &[u8]) -> Vec<Document> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        legacy_octal_numbers: true,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_REPEATED_NODES },
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST_NESTING,
            max_documents: MOST_DOCUMENTS,
            max_nodes: MOST_NODES,
            max_events: 2 * MOST_NODES,
            max_total_scalar_bytes: LARGEST_INPUT,
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut documents: Vec<Document> = Vec::new();
    for document in serde_saphyr::read_with_options::<_, Spanned<Value>>(&mut manifest, options) {
        match document {
            Ok(document) => documents.push((document.referenced.line(), Ok(document.value))),
            Err(error) => {
                let line = error.location().map(|at| at.line()).or(documents.last().map(|(line, _)| *line));
                documents.push((line.unwrap_or(1), Err(error.to_string())));
                break;
            }
        }
    }
    documents
}
