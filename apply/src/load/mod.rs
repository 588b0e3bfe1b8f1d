//! [`ObjectSet::load`]: reads YAML or JSON manifests into an object set, with the same result as `kubectl apply`.

mod yaml;

use kube::api::DynamicObject;
use serde_json::{Value, value::RawValue};

use crate::{
    DEPENDS_ON_ANNOTATION, ObjectSet, dependency, json, object_set::Entry,
    other_tools::chart_hooks::ChartHook,
};

const LARGEST_INPUT: usize = 256 << 20;

/// An error in a manifest. It never quotes the manifest, which may hold a Secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("document {document}, line {line}: {problem}")]
#[non_exhaustive]
pub struct LoadError {
    /// The number of the document, from 1. Empty documents are not counted.
    pub document: usize,
    /// The line of the input, from 1: that of a syntax error, or else the line where the document starts.
    pub line: u64,
    /// What is wrong.
    pub problem: String,
}

struct Document {
    /// The line where the document starts.
    line: u64,
    value: Value,
}

impl LoadError {
    /// An error in the first document. The caller corrects the number with [`LoadError::in_document`].
    fn new(line: u64, problem: impl Into<String>) -> Self {
        Self { document: 1, line, problem: problem.into() }
    }

    fn in_document(self, document: usize) -> Self {
        Self { document, ..self }
    }
}

impl ObjectSet {
    /// Reads YAML or JSON: any number of documents, each an object, a `List` or an array of objects.
    ///
    /// The text means what it means to `kubectl apply`, so `yes` is a boolean and `0644` is octal, or else it is
    /// refused. It may be UTF-8 or UTF-16, up to 256 MiB long, and 64 levels deep (128 for JSON).
    ///
    /// Objects are put into stages by their [`DEPENDS_ON_ANNOTATION`], which may name any object of the applied set.
    ///
    /// Input with no document is refused, since a failed template would otherwise prune the whole set. Write the
    /// empty set as `[]` or as an empty `List`.
    ///
    /// ```
    /// let set = remuda_apply::ObjectSet::load("{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}")?;
    /// assert_eq!(set.len(), 1);
    /// # Ok::<(), remuda_apply::LoadError>(())
    /// ```
    #[doc(alias = "ToObjects", alias = "from_yaml", alias = "from_json")]
    pub fn load(manifest: impl AsRef<[u8]>) -> Result<Self, LoadError> {
        let documents = read_documents(&text_of(manifest.as_ref())?);
        if documents.is_empty() {
            let problem = "the input is empty or holds only comments; write [] for a set with no objects";
            return Err(LoadError::new(1, problem));
        }
        let mut set = Self::new();
        let mut unfilled = None;
        for (number, document) in (1..).zip(documents) {
            let Document { line, value } = document.map_err(|error| error.in_document(number))?;
            // A template whose loop had nothing to loop over produces a List with null items.
            if value.get("items").is_some_and(Value::is_null) {
                let problem =
                    "its items are blank and there is no other object; write [] for a set with no objects";
                unfilled.get_or_insert(LoadError::new(line, problem).in_document(number));
            }
            set.add_document(value).map_err(|problem| LoadError::new(line, problem).in_document(number))?;
        }
        unfilled.filter(|_| set.is_empty()).map_or(Ok(set), Err)
    }

    fn add_document(&mut self, mut document: Value) -> Result<(), String> {
        let kind = json::text(&document["kind"]).to_owned();
        // A custom kind may end in "List" and have items too, but then it has a name.
        let listed =
            kind.strip_suffix("List").filter(|of| of.is_empty() || json::meta(&document, "name").is_empty());
        let items = match (listed, &mut document) {
            (_, Value::Array(items)) => std::mem::take(items),
            (Some(_), Value::Object(list)) => match list.remove("items") {
                Some(Value::Array(items)) => items,
                Some(Value::Null) => Vec::new(),
                _ => return Err(format!("a {kind} needs a list named items")),
            },
            (None, other) if other.get("items").is_some() && other.get("metadata").is_none() => {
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

    fn add_object(&mut self, mut object: Value) -> Result<(), String> {
        if !object.is_object() {
            return Err("it is not a Kubernetes object".to_owned());
        }
        // Argo CD generates a new name for each run of a hook. Apply uses one fixed name, and replaces the object.
        if json::meta(&object, "name").is_empty() && ChartHook::of(&object).is_some() {
            let name = json::meta(&object, "generateName").trim_end_matches(['-', '.']).to_owned();
            json::set(&mut object, &["metadata"], "name", name);
        }
        for field in ["apiVersion", "kind", "metadata.name"] {
            match field.split('.').fold(&object, |value, name| &value[name]) {
                Value::String(text) if !text.is_empty() => {}
                Value::Null | Value::String(_) => return Err(format!("{field} is missing")),
                _ => return Err(format!("{field} is not a string; put it in quotes")),
            }
        }
        settle_null_metadata(&mut object["metadata"]);
        make_whole_numbers_integers(&mut object);
        let json = object.to_string().into_bytes();
        let checked: DynamicObject = remuda_rest::decode(&json).map_err(|error| error.to_string())?;
        let entry = Entry::of(&checked).map_err(|(_, problem)| problem)?;
        let dependencies = dependency::parse(json::annotation(&object, DEPENDS_ON_ANNOTATION))?;
        // Keep the original JSON: decoding has dropped any misspelt metadata field, which the server should refuse.
        self.push(Ok(Entry { json: json.into(), creates_without_nulls: true, dependencies, ..entry }));
        Ok(())
    }
}

/// Parses a manifest as [`ObjectSet::load`] does, but takes any document, and any number of them.
pub fn read_manifest(manifest: &[u8]) -> Result<Vec<Value>, LoadError> {
    let numbered = (1..).zip(read_documents(&text_of(manifest)?));
    numbered.map(|(number, read)| Ok(read.map_err(|error| error.in_document(number))?.value)).collect()
}

fn text_of(manifest: &[u8]) -> Result<String, LoadError> {
    if manifest.len() > LARGEST_INPUT {
        return Err(LoadError::new(1, "the input is over 256 MiB"));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(manifest);
    // kubectl reads line by line. Each of several joined files may start with a byte-order mark.
    let text: String = text.lines().flat_map(|line| [line.trim_start_matches('\u{feff}'), "\n"]).collect();
    if malformed {
        return Err(encoding_error(&text));
    }
    Ok(text)
}

/// Like kubectl, treats a null annotation as empty, and any other null in the metadata as absent.
fn settle_null_metadata(metadata: &mut Value) {
    let Value::Object(fields) = metadata else { return };
    fields.retain(|_, value| !value.is_null());
    if let Some(Value::Object(labels)) = fields.get_mut("labels") {
        labels.retain(|_, value| !value.is_null());
    }
    if let Some(Value::Object(annotations)) = fields.get_mut("annotations") {
        annotations.values_mut().filter(|value| value.is_null()).for_each(|value| *value = "".into());
    }
}

/// kubectl sends `2.0` and `1e3` without a fraction, so they fit an integer field.
fn make_whole_numbers_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole_numbers_integers),
        Value::Object(fields) => fields.values_mut().for_each(make_whole_numbers_integers),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().and_then(|float| float.to_string().parse::<i64>().ok()) {
                *number = whole.into();
            }
        }
        _ => {}
    }
}

/// The error for invalid UTF-8. It points at the first replacement character that the decoder put into `text`.
fn encoding_error(text: &str) -> LoadError {
    let end =
        text.find(char::REPLACEMENT_CHARACTER).map_or(text.len(), |start| text.ceil_char_boundary(start + 1));
    let line = text[..end].lines().count() as u64;
    let document = read_documents(&text[..end]).len().max(1);
    LoadError::new(line, "the text is not valid UTF-8; save the file as UTF-8").in_document(document)
}

fn read_documents(text: &str) -> Vec<Result<Document, LoadError>> {
    json_documents(text).unwrap_or_else(|| yaml::documents(text))
}

/// Reads concatenated JSON values, which are not valid YAML. `None` if the text is not JSON.
fn json_documents(text: &str) -> Option<Vec<Result<Document, LoadError>>> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut documents = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    while let Some(raw) = stream.next() {
        let json = raw.ok()?.get();
        let start = stream.byte_offset() - json.len();
        line += text[counted..start].matches('\n').count() as u64;
        counted = start;
        match serde_json::from_str(json) {
            Ok(Value::Null) => {}
            Ok(value) => documents.push(Ok(Document { line, value })),
            Err(error) => {
                let line = line + (error.line() as u64).saturating_sub(1);
                let message = error.to_string();
                let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
                documents.push(Err(LoadError::new(line, problem)));
            }
        }
    }
    Some(documents)
}
