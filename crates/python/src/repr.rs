//! How our objects show themselves.

use pyo3::prelude::*;

/// Longer values, such as a prompt's block ids, are cut.
const MAX_VALUE_CHARS: usize = 200;

/// As in `<disagg.Pages tokens=40, blocks=[[3, 7]]>`: the class, and these attributes as Python shows them.
pub fn of(object: &Bound<'_, PyAny>, attributes: &[&str]) -> PyResult<String> {
    let mut fields = Vec::new();
    for name in attributes {
        let mut value = object.getattr(name)?.repr()?.to_string();
        if let Some((end, _)) = value.char_indices().nth(MAX_VALUE_CHARS) {
            value.replace_range(end.., "...");
        }
        fields.push(format!("{name}={value}"));
    }
    Ok(format!("<disagg.{} {}>", object.get_type().name()?, fields.join(", ")))
}
