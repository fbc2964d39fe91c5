//! Go templates over JSON, for `--format`.

use anyhow::anyhow;
use gtmpl::{Context, FuncError, Value};
use serde::Serialize;
use serde_json::{Value as Json, ser::PrettyFormatter};

pub struct Template(gtmpl::Template);

impl Template {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut template = gtmpl::Template::default();
        template.add_func("json", |arguments| Ok(only(arguments)?.to_string().into()));
        template.add_func("prettyjson", |arguments| Ok(indented(&only(arguments)?).into()));
        template.parse(text).map_err(|error| anyhow!("--format is not a Go template: {error}"))?;
        Ok(Self(template))
    }

    pub fn render(&self, data: &Json) -> anyhow::Result<String> {
        self.0.render(&Context::from(from_json(data))).map_err(|error| match error {
            gtmpl::error::ExecError::NoFiledFor(field, Value::Object(fields)) => {
                let mut known: Vec<_> = fields.into_keys().collect();
                known.sort();
                anyhow!("--format names the field {field}, which is not one of {}", known.join(", "))
            }
            other => anyhow!("--format cannot be filled in: {other}"),
        })
    }
}

/// With Go's four spaces.
pub fn indented(data: &Json) -> String {
    let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), PrettyFormatter::with_indent(b"    "));
    data.serialize(&mut serializer).expect("JSON can be written to memory");
    String::from_utf8_lossy(&serializer.into_inner()).into()
}

fn only(arguments: &[Value]) -> Result<Json, FuncError> {
    match arguments {
        [value] => Ok(to_json(value)),
        _ => Err(FuncError::ExactlyXArgs("json".into(), 1)),
    }
}

fn from_json(data: &Json) -> Value {
    match data {
        Json::Null => Value::NoValue,
        Json::Bool(truth) => (*truth).into(),
        Json::Number(number) => number.as_i64().unwrap_or_default().into(),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::Array(items.iter().map(from_json).collect()),
        Json::Object(fields) => {
            Value::Object(fields.iter().map(|(key, item)| (key.clone(), from_json(item))).collect())
        }
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::NoValue | Value::Nil | Value::Function(_) => Json::Null,
        Value::Bool(truth) => (*truth).into(),
        Value::Number(number) => number.as_i64().into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_json).collect(),
        Value::Object(fields) | Value::Map(fields) => {
            let sorted: std::collections::BTreeMap<_, _> = fields.iter().collect();
            sorted.into_iter().map(|(key, item)| (key.clone(), to_json(item))).collect()
        }
    }
}
