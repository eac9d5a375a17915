//! Request parameters as versioned JSON, with TensorRT-LLM's keys.
//!
//! A hop such as a protobuf `Struct` turns every number into a double. So whole doubles are read as integers, and
//! whatever needs more than a double's 53 bits is written as a string.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Number, Value};

use super::{HistoryOutline, RequestId, RequestParams, ScheduleStyle};
use crate::{Error, Result, ensure, error};

const VERSION: u32 = 1;
const MAX_VALUE_ENTRIES: usize = 1024;
/// From here on, a double stands for several integers.
const FIRST_INEXACT: u64 = 1 << 53;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Json {
    version: Option<Number>,
    disagg_request_id: Option<Number>,
    ctx_request_id: Option<Number>,
    ctx_dp_rank: Option<Number>,
    #[serde(deserialize_with = "small_value")]
    ctx_info_endpoint: Value,
    #[serde(deserialize_with = "small_value")]
    schedule_style: Value,
    attempt: Option<Number>,
    tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nonce: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ctx_host: Option<String>,
    /// A request's body may have a `priority` of its own, with another meaning.
    #[serde(skip_serializing_if = "Option::is_none")]
    transfer_priority: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    transfer_receivers: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    history_tokens: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    history_marks: Option<String>,
    /// An id's digits, if a double cannot hold it.
    #[serde(skip_serializing_if = "Option::is_none")]
    disagg_request_id_text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ctx_request_id_text: Option<String>,
}

/// Reads a value of few entries, since a tree of values takes up to a hundred times the memory of its text.
fn small_value<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Value, D::Error> {
    crate::wire::bounded::deserialize(deserializer, MAX_VALUE_ENTRIES)
}

impl From<RequestParams> for Json {
    fn from(params: RequestParams) -> Self {
        let number = |id: Option<RequestId>| id.map(|id| id.0.into());
        let text = |id: Option<RequestId>| id.filter(|id| id.0 >= FIRST_INEXACT).map(|id| id.to_string());
        Self {
            version: Some(VERSION.into()),
            disagg_request_id: number(params.disagg_request_id),
            ctx_request_id: number(params.ctx_request_id),
            ctx_dp_rank: params.ctx_dp_rank.map(Number::from),
            schedule_style: u8::from(params.is_generation_first()).into(),
            ctx_info_endpoint: params.ctx_info_endpoint.into(),
            attempt: Some(params.attempt.into()),
            tag: params.tag,
            nonce: params.nonce.map(|nonce| nonce.to_string()),
            prompt_hash: params.prompt_hash,
            ctx_host: params.ctx_host,
            transfer_priority: if params.priority == 0 { None } else { Some(params.priority.into()) },
            transfer_receivers: params.receivers.map(Number::from),
            history_tokens: params.history.as_ref().map(|history| history.tokens.into()),
            history_marks: params.history.map(|history| history.marks),
            disagg_request_id_text: text(params.disagg_request_id),
            ctx_request_id_text: text(params.ctx_request_id),
        }
    }
}

impl TryFrom<Json> for RequestParams {
    type Error = Error;

    fn try_from(json: Json) -> Result<Self> {
        let version = count("version", json.version)?.unwrap_or(VERSION);
        ensure!(version <= VERSION, Invalid, "version {version} is newer than this build reads ({VERSION})");
        let params = Self {
            disagg_request_id: id("disagg_request_id", json.disagg_request_id, json.disagg_request_id_text)?,
            ctx_request_id: id("ctx_request_id", json.ctx_request_id, json.ctx_request_id_text)?,
            ctx_dp_rank: count("ctx_dp_rank", json.ctx_dp_rank)?,
            ctx_info_endpoint: endpoint(json.ctx_info_endpoint)?,
            schedule_style: schedule_style(&json.schedule_style)?,
            attempt: count("attempt", json.attempt)?.unwrap_or(0),
            tag: json.tag,
            nonce: json.nonce.map(|text| text.parse()).transpose()?,
            prompt_hash: json.prompt_hash,
            ctx_host: json.ctx_host,
            priority: priority(json.transfer_priority)?,
            receivers: count("transfer_receivers", json.transfer_receivers)?,
            history: count("history_tokens", json.history_tokens)?
                .map(|tokens| HistoryOutline::new(tokens, json.history_marks.unwrap_or_default()))
                .transpose()?,
        };
        params.check()?;
        Ok(params)
    }
}

fn whole(key: &str, number: &Number) -> Result<u64> {
    if let Some(integer) = number.as_u64() {
        return Ok(integer);
    }
    let double = number.as_f64().filter(|double| *double >= 0.0 && double.fract() == 0.0);
    let double =
        double.ok_or_else(|| error!(Invalid, "{key} must be a whole number from 0, not {number}"))?;
    let is_exact = double < FIRST_INEXACT as f64;
    ensure!(
        is_exact,
        Invalid,
        "{key} has become the double {number}, which has lost its last digits; keep it below 2^53"
    );
    Ok(double as u64)
}

fn count(key: &str, number: Option<Number>) -> Result<Option<u32>> {
    let Some(number) = number else { return Ok(None) };
    let count = whole(key, &number)?.try_into();
    count.map(Some).map_err(|_| error!(Invalid, "{key} must be below 2^32, not {number}"))
}

fn priority(number: Option<Number>) -> Result<i32> {
    let Some(number) = number else { return Ok(0) };
    match number.as_f64() {
        Some(double) if double == f64::from(double as i32) => Ok(double as i32),
        _ => Err(error!(Invalid, "transfer_priority must be a whole number of 32 bits, not {number}")),
    }
}

fn id(key: &str, number: Option<Number>, text: Option<String>) -> Result<Option<RequestId>> {
    let Some(number) = number else { return Ok(None) };
    match text.and_then(|text| text.parse().ok()) {
        Some(exact) if is_rounding_of(&number, exact) => Ok(Some(RequestId(exact))),
        // There is no text, or a router has replaced the number and left the text of the old id.
        _ => whole(key, &number).map(|id| Some(RequestId(id))),
    }
}

/// Some hops write a double as an integer again: with all of its digits, or with the shortest that name it.
fn is_rounding_of(number: &Number, exact: u64) -> bool {
    let double = exact as f64;
    match number.as_u64() {
        Some(integer) => integer == double as u64 || integer.to_string() == double.to_string(),
        None => number.as_f64() == Some(double),
    }
}

fn schedule_style(style: &Value) -> Result<ScheduleStyle> {
    if style.is_null() || style == 0.0 || style == "context_first" {
        Ok(ScheduleStyle::ContextFirst)
    } else if style == 1.0 || style == "generation_first" {
        Ok(ScheduleStyle::GenerationFirst)
    } else {
        Err(error!(Invalid, "schedule_style must be 0 or 1, not {style}"))
    }
}

/// TensorRT-LLM's routers pass the endpoint both bare and as a list of one.
fn endpoint(value: Value) -> Result<Option<String>> {
    let bare = match value {
        Value::Array(mut list) if list.len() == 1 => list.remove(0),
        bare => bare,
    };
    match bare {
        Value::Null => Ok(None),
        Value::String(endpoint) => Ok(Some(endpoint)),
        other => Err(error!(Invalid, "ctx_info_endpoint must be one host:port, not {other}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_survive_json() {
        let mut params =
            RequestParams::default().with_id(u64::MAX).with_tag("lora-7").generation_first().next_attempt();
        params = params.with_nonce(u64::MAX).with_prompt(&[1, 2, 3]).for_receivers(3);
        params.history = Some(crate::request::History::new(&[7; 40]).outline());
        params.ctx_info_endpoint = Some("[::1]:7400".into());
        assert_eq!(RequestParams::from_json(&params.to_json()), Ok(params));
    }

    #[test]
    fn upstreams_spelling_and_unknown_keys_are_read() {
        let text = r#"{"request_type": "generation_only", "disagg_request_id": 9, "ctx_request_id": 7,
            "ctx_dp_rank": null, "ctx_info_endpoint": ["node1:7400"], "schedule_style": "generation_first"}"#;
        let params = RequestParams::from_json(text).unwrap();
        assert_eq!(params.id(), Ok(RequestId(7)));
        assert_eq!(params.ctx_info_endpoint.as_deref(), Some("node1:7400"));
        assert_eq!(params.schedule_style, ScheduleStyle::GenerationFirst);
    }

    #[test]
    fn parameters_survive_a_hop_that_knows_only_doubles() {
        type Spelling = fn(f64) -> String;
        let spellings: [Spelling; 4] =
            [|x| format!("{x:.1}"), |x| format!("{x:e}"), |x| format!("{x:.0}"), |x| format!("{x}")];
        for id in [0, 123_456_789, FIRST_INEXACT - 1, FIRST_INEXACT + 1, (1 << 62) + 12_345, u64::MAX - 7] {
            let mut params = RequestParams::default().with_id(id).generation_first().next_attempt();
            params.ctx_request_id = Some(RequestId(id));
            params.ctx_dp_rank = Some(3);
            let params = params.with_nonce(u64::MAX - 1);
            let keys: serde_json::Map<_, _> = serde_json::from_str(&params.to_json()).unwrap();
            for spell in spellings {
                let entry = |(key, value): (&String, &Value)| {
                    format!("{key:?}: {}", value.as_f64().map_or_else(|| value.to_string(), spell))
                };
                let text = format!("{{{}}}", Vec::from_iter(keys.iter().map(entry)).join(","));
                assert_eq!(RequestParams::from_json(&text).as_ref(), Ok(&params), "{text}");
            }
        }
    }

    #[test]
    fn an_id_that_the_router_replaces_wins_over_the_digits_of_the_last() {
        let text =
            r#"{"disagg_request_id": 4611686018427400250, "disagg_request_id_text": "4611686018427400249"}"#;
        assert_eq!(RequestParams::from_json(text).unwrap().id(), Ok(RequestId(4_611_686_018_427_400_250)));
    }

    #[test]
    fn bad_parameters_are_refused_with_the_cause() {
        for (text, expected) in [
            (r#"{"version": 2}"#, "version 2 is newer"),
            (r#"{"ctx_info_endpoint": "a\nb:1"}"#, "is not host:port"),
            (r#"{"ctx_info_endpoint": ["a:1", "b:2"]}"#, "must be one host:port"),
            (r#"{"schedule_style": 2}"#, "schedule_style must be"),
            (r#"{"disagg_request_id": -1}"#, "disagg_request_id must be a whole number"),
            (r#"{"attempt": 1.5}"#, "attempt must be a whole number"),
            (r#"{"ctx_dp_rank": 4294967296.0}"#, "ctx_dp_rank must be below 2^32"),
            (r#"{"ctx_request_id": 9007199254740992.0}"#, "ctx_request_id has become the double"),
            (r#"{"transfer_receivers": 0}"#, "1 to 1024 receivers"),
            (r#"{"history_tokens": 40, "history_marks": "00"}"#, "history_marks do not belong"),
            (r#"{"nonce": "7"}"#, "nonce must be"),
            ("[1]", "must be a JSON object"),
        ] {
            let error = RequestParams::from_json(text).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn a_large_tree_is_refused_before_it_is_built() {
        for key in ["ctx_info_endpoint", "schedule_style"] {
            let text = format!(r#"{{"{key}": [{}0]}}"#, r#"{"":0},"#.repeat(100_000));
            let error = RequestParams::from_json(&text).unwrap_err();
            assert!(error.to_string().contains("more than 1024 entries"), "{error}");
        }
    }
}
