//! Turns the schemas of one API group into Rust types, which have no names yet. Equal schemas become one type.

use std::collections::HashMap;

use anyhow::{Result, bail};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps as Schema, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};

use crate::{
    input::{Group, Kind},
    kubernetes::{self, KubernetesType, is_quantity},
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Type {
    /// A type that needs no declaration, such as `String` or `corev1::Container`.
    Existing(String),
    /// An index into [`Model::declarations`].
    Declared(usize),
    List(Box<Type>),
    Map(Box<Type>),
    Nullable(Box<Type>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Field {
    /// The name in JSON.
    pub key: String,
    pub type_: Type,
    pub is_optional: bool,
    pub description: String,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Struct {
    pub fields: Vec<Field>,
    /// Whether the API server stores fields that the schema does not name.
    pub keeps_other_fields: bool,
    /// The Kubernetes type that replaces this struct, in the versions of Kubernetes where it has all of these fields.
    pub replacement: Option<KubernetesType>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Shape {
    Struct(Struct),
    Enum(Vec<String>),
}

pub(crate) struct Declaration {
    pub shape: Shape,
    /// Each place where the type is used.
    pub uses: Vec<FieldPath>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct FieldPath {
    /// An index into [`Model::kinds`].
    pub kind: usize,
    pub steps: Vec<Step>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub key: String,
    /// Whether the type is that of the field's items or values, and not of the field itself.
    pub is_item: bool,
}

pub(crate) struct Model<'a> {
    pub group: &'a Group,
    /// The struct of each of the group's kinds, in the same order.
    pub kinds: Vec<Struct>,
    pub declarations: Vec<Declaration>,
    pub warnings: Vec<String>,
    /// Finds an equal declaration. The path holds only the part that must be equal too.
    known: HashMap<(Shape, FieldPath), usize>,
}

/// Where a schema is.
struct Position {
    path: FieldPath,
    /// The file, the CRD and the path in it, for messages.
    origin: String,
    /// A list that keeps unknown fields passes that on to its items.
    keeps_other_fields: bool,
}

impl Position {
    fn field(&self, key: &str) -> Self {
        let mut path = self.path.clone();
        path.steps.push(Step { key: key.to_owned(), is_item: false });
        let origin = format!("{}.properties.{}", self.origin, key.escape_debug());
        Self { path, origin, keeps_other_fields: false }
    }

    fn item(&self, keyword: &str, keeps_other_fields: bool) -> Self {
        let mut path = self.path.clone();
        path.steps.last_mut().into_iter().for_each(|step| step.is_item = true);
        Self { path, origin: format!("{}.{keyword}", self.origin), keeps_other_fields }
    }

    fn is_status(&self) -> bool {
        matches!(&*self.path.steps, [field] if field.key == "status" && !field.is_item)
    }
}

fn existing(name: &str) -> Type {
    Type::Existing(name.to_owned())
}

impl<'a> Model<'a> {
    pub fn of(group: &'a Group) -> Result<Self> {
        let mut model = Self {
            group,
            kinds: Vec::new(),
            declarations: Vec::new(),
            warnings: Vec::new(),
            known: HashMap::new(),
        };
        for kind in &group.kinds {
            let root = model.kind(kind)?;
            model.kinds.push(root);
        }
        Ok(model)
    }

    /// The fields of a kind, without `apiVersion`, `kind` and `metadata`.
    fn kind(&mut self, kind: &Kind) -> Result<Struct> {
        let path = FieldPath { kind: self.kinds.len(), steps: Vec::new() };
        let at = Position { path, origin: kind.origin.clone(), keeps_other_fields: false };
        if let Some(other) = kind.schema.type_.as_ref().filter(|name| *name != "object") {
            bail!("{}.type is {other:?}, and must be object", at.origin);
        }
        let mut schema = kind.schema.clone();
        schema
            .properties
            .get_or_insert_default()
            .retain(|key, _| !matches!(&**key, "apiVersion" | "kind" | "metadata"));
        let fields = schema.properties.get_or_insert_default();
        if kubernetes::allows_unnamed_fields(&kind.schema) && fields.is_empty() {
            self.warnings.push(format!("{} names no field, so each is a JSON value", at.origin));
        }
        // Status handlers need a field for the status, even if the schema says nothing of it.
        if kubernetes::allows_unnamed_fields(&kind.schema) && kind.has_status {
            fields
                .entry("status".to_owned())
                .or_insert_with(|| Schema { type_: Some("object".to_owned()), ..Schema::default() });
        }
        self.struct_of(&schema, &at)
    }

    fn type_of(&mut self, schema: &Schema, at: &Position) -> Result<Type> {
        if schema.x_kubernetes_int_or_string == Some(true) {
            return Ok(existing(if is_quantity(schema) { "Quantity" } else { "IntOrString" }));
        }
        Ok(match (schema.type_.as_deref().unwrap_or_default(), schema.format.as_deref()) {
            ("boolean", _) => existing("bool"),
            ("integer", Some("int32")) => existing("i32"),
            ("integer", _) => existing("i64"),
            ("number", _) => existing("f64"),
            ("string", Some("date-time")) => existing("DateTime"),
            ("string", Some("byte")) => existing("ByteString"),
            ("string", _) => self.string(schema, at),
            ("array", _) => Type::List(Box::new(match &schema.items {
                Some(JSONSchemaPropsOrArray::Schema(items)) => {
                    self.item(items, &at.item("items", keeps_other_fields(schema, at)))?
                }
                _ => self.untyped(at, "has no one schema for its items, so each is"),
            })),
            ("object", _) => self.object(schema, at)?,
            ("", _) => self.untyped(at, "has no type, so it is"),
            (other, _) => bail!(
                "{}.type is {other:?}, and must be array, boolean, integer, number, object or string",
                at.origin
            ),
        })
    }

    fn untyped(&mut self, at: &Position, why: &str) -> Type {
        self.warnings.push(format!("{} {why} a JSON value", at.origin));
        existing("Value")
    }

    fn item(&mut self, schema: &Schema, at: &Position) -> Result<Type> {
        let type_ = self.type_of(schema, at)?;
        Ok(if schema.nullable == Some(true) { Type::Nullable(Box::new(type_)) } else { type_ })
    }

    fn string(&mut self, schema: &Schema, at: &Position) -> Type {
        let mut values = Vec::<String>::new();
        for value in schema.enum_.iter().flatten().filter_map(|value| value.0.as_str()) {
            if !values.iter().any(|known| known == value) {
                values.push(value.to_owned());
            }
        }
        if values.is_empty() { existing("String") } else { self.declare(Shape::Enum(values), at) }
    }

    fn object(&mut self, schema: &Schema, at: &Position) -> Result<Type> {
        let has_fields = schema.properties.as_ref().is_some_and(|fields| !fields.is_empty());
        if !has_fields {
            return Ok(Type::Map(Box::new(match &schema.additional_properties {
                Some(JSONSchemaPropsOrBool::Schema(values)) => {
                    self.item(values, &at.item("additionalProperties", false))?
                }
                _ => existing("Value"),
            })));
        }
        // A status must be a type of this crate, so that it can be given conditions.
        let may_replace = !at.is_status() && !at.keeps_other_fields;
        let field = at.path.steps.last().map_or("", |step| &step.key);
        match may_replace.then(|| kubernetes::recognize(schema, field)).flatten() {
            Some(found) if found.since == kubernetes::OLDEST => Ok(Type::Existing(found.path)),
            replacement => {
                let declared = Struct { replacement, ..self.struct_of(schema, at)? };
                Ok(self.declare(Shape::Struct(declared), at))
            }
        }
    }

    fn struct_of(&mut self, schema: &Schema, at: &Position) -> Result<Struct> {
        let is_resource = schema.x_kubernetes_embedded_resource == Some(true);
        let mut fields = Vec::new();
        for (key, field) in schema.properties.iter().flatten() {
            let at = at.field(key);
            let mut type_ = match &**key {
                // The API server keeps all of an embedded resource's metadata, whatever the schema says of it.
                "metadata" if is_resource => existing("metav1::ObjectMeta"),
                _ => self.type_of(field, &at)?,
            };
            // The API server fills in a default before it checks for required fields.
            let is_required = schema.required.iter().flatten().any(|name| name == key);
            let is_optional = !is_required || field.default.is_some() || at.is_status();
            // In any other field, null means the same as leaving the field out.
            if field.nullable == Some(true) && (!is_optional || field.default.is_some()) && !at.is_status() {
                type_ = Type::Nullable(Box::new(type_));
            }
            fields.push(Field { key: key.clone(), type_, is_optional, description: description_of(field) });
        }
        Ok(Struct { fields, keeps_other_fields: keeps_other_fields(schema, at), replacement: None })
    }

    fn declare(&mut self, shape: Shape, at: &Position) -> Type {
        // Equal descriptions show that two schemas come from one type. Without any, their fields must have one name.
        let is_described = matches!(&shape, Shape::Struct(declared)
            if declared.replacement.is_some() || declared.fields.iter().any(|field| !field.description.is_empty()));
        let distinguishing = match &*at.path.steps {
            // Each kind has a spec and a status of its own.
            [_] => at.path.clone(),
            [.., last] if !is_described => FieldPath { kind: 0, steps: vec![last.clone()] },
            _ => FieldPath::default(),
        };
        let index = *self.known.entry((shape.clone(), distinguishing)).or_insert_with(|| {
            self.declarations.push(Declaration { shape, uses: Vec::new() });
            self.declarations.len() - 1
        });
        self.declarations[index].uses.push(at.path.clone());
        Type::Declared(index)
    }
}

fn keeps_other_fields(schema: &Schema, at: &Position) -> bool {
    at.keeps_other_fields || kubernetes::allows_unnamed_fields(schema)
}

fn description_of(field: &Schema) -> String {
    let description = field.description.clone().unwrap_or_default();
    match &field.default {
        Some(default) => format!("{description}\n\nThe API server's default is `{}`.", default.0),
        None => description,
    }
}
