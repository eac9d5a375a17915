//! A range as `[start, end]`. Serde's own form is a map that refuses unknown fields, and ours must skip them.

use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn serialize<S: Serializer>(range: &Range<u32>, serializer: S) -> Result<S::Ok, S::Error> {
    (range.start, range.end).serialize(serializer)
}

pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Range<u32>, D::Error> {
    Deserialize::deserialize(deserializer).map(|(start, end)| start..end)
}

#[cfg(test)]
mod tests {
    use serde_json::{json, to_value};

    use crate::planner::Area;
    use crate::topology::Holding;
    use crate::wire::{decode, to_body};

    #[test]
    fn ranges_travel_as_pairs() {
        let area = Area { tokens: 1..2, layers: 3..4 };
        let form = json!({"tokens": [1, 2], "layers": [3, 4]});
        assert_eq!(to_value(&area).unwrap(), form);
        assert_eq!(decode(&to_body(&form).unwrap()), Ok(area));
        let holding = Holding::layers([0]).head_range(2..4, 8);
        assert_eq!(to_value(&holding).unwrap()["heads"]["range"]["range"], json!([2, 4]));
        assert_eq!(decode(&to_body(&holding).unwrap()), Ok(holding));
    }
}
