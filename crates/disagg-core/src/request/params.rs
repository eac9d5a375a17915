//! The parameters that a router passes between the two sides, as versioned JSON with TensorRT-LLM's keys.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Result, ensure, error};

const VERSION: u32 = 1;
const MAX_JSON_BYTES: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_VALUE_ENTRIES: usize = 1024;

/// Names one request on both sides. It comes from the router or the context side, never from an engine's
/// own numbering, and is used again only with a higher attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

impl From<u64> for RequestId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Which side the router calls first. In JSON it is 0 or 1; the lower-case names are read too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScheduleStyle {
    /// The generation side is called with the context side's answer.
    #[default]
    ContextFirst,
    /// Both are called at once, and prefill waits for the generation side's pages.
    GenerationFirst,
}

/// All that either side needs to find the other's half of a request.
///
/// Unknown JSON keys are skipped, so the object can share a body with others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Json", into = "Json")]
#[non_exhaustive]
pub struct RequestParams {
    /// The request's id; `None` until the router or the context side has given one.
    pub disagg_request_id: Option<RequestId>,
    /// The id under which the context side holds the request, if that differs, as after a router's retry.
    pub ctx_request_id: Option<RequestId>,
    /// The context side's attention-DP group; `None` if it is not known yet.
    pub ctx_dp_rank: Option<u32>,
    /// The `host:port` that the context instance advertises.
    pub ctx_info_endpoint: Option<String>,
    /// Which side is called first.
    pub schedule_style: ScheduleStyle,
    /// Counts the tries at receiving this request.
    pub attempt: u32,
    /// Anything else that both sides must share, such as an adapter or a weights epoch. At most 1 KiB.
    pub tag: Option<String>,
}

impl RequestParams {
    /// Sets the request's id.
    #[must_use]
    pub fn with_id(self, id: impl Into<RequestId>) -> Self {
        Self { disagg_request_id: Some(id.into()), ..self }
    }

    /// Sets the tag.
    #[must_use]
    pub fn with_tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Marks the request as generation-first.
    #[must_use]
    pub fn generation_first(self) -> Self {
        Self { schedule_style: ScheduleStyle::GenerationFirst, ..self }
    }

    /// The same request, for another try.
    #[must_use]
    pub fn next_attempt(self) -> Self {
        Self { attempt: self.attempt.saturating_add(1), ..self }
    }

    /// The id that both sides use.
    ///
    /// # Errors
    /// If there is none.
    pub fn id(&self) -> Result<RequestId> {
        let id = self.ctx_request_id.or(self.disagg_request_id);
        id.ok_or_else(|| error!(Invalid, "the request parameters have no disagg_request_id"))
    }

    /// Reads parameters from an untrusted body of at most 1 MiB.
    ///
    /// # Errors
    /// Names the key that is wrong, or the version that is too new.
    pub fn from_json(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_JSON_BYTES, Invalid, "request parameters have at most 1 MiB");
        ensure!(text.trim_start().starts_with('{'), Invalid, "request parameters must be a JSON object");
        serde_json::from_str(text).map_err(|cause| error!(Invalid, "bad request parameters: {cause}"))
    }

    /// Writes the parameters as one JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_tag(self.tag.as_deref())?;
        self.ctx_info_endpoint.as_deref().map_or(Ok(()), check_endpoint)
    }
}

pub(crate) fn check_tag(tag: Option<&str>) -> Result<()> {
    ensure!(tag.is_none_or(|tag| tag.len() <= MAX_TEXT_BYTES), Invalid, "a tag has at most 1 KiB");
    Ok(())
}

pub(crate) fn check_endpoint(endpoint: &str) -> Result<()> {
    let plain = endpoint.len() <= MAX_TEXT_BYTES && endpoint.bytes().all(|byte| byte.is_ascii_graphic());
    let has_port =
        endpoint.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    ensure!(plain && has_port, Invalid, "the endpoint {endpoint:?} is not host:port");
    Ok(())
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Json {
    version: Option<u32>,
    disagg_request_id: Option<RequestId>,
    ctx_request_id: Option<RequestId>,
    ctx_dp_rank: Option<u32>,
    #[serde(deserialize_with = "small")]
    ctx_info_endpoint: serde_json::Value,
    #[serde(deserialize_with = "small")]
    schedule_style: serde_json::Value,
    attempt: Option<u32>,
    tag: Option<String>,
}

/// A tree of values takes up to a hundred times the memory of its text.
fn small<'a, D: Deserializer<'a>>(deserializer: D) -> Result<serde_json::Value, D::Error> {
    crate::wire::bounded::deserialize(deserializer, MAX_VALUE_ENTRIES)
}

impl From<RequestParams> for Json {
    fn from(params: RequestParams) -> Self {
        Self {
            version: Some(VERSION),
            disagg_request_id: params.disagg_request_id,
            ctx_request_id: params.ctx_request_id,
            ctx_dp_rank: params.ctx_dp_rank,
            ctx_info_endpoint: params.ctx_info_endpoint.into(),
            schedule_style: u8::from(params.schedule_style == ScheduleStyle::GenerationFirst).into(),
            attempt: Some(params.attempt),
            tag: params.tag,
        }
    }
}

impl TryFrom<Json> for RequestParams {
    type Error = Error;

    fn try_from(json: Json) -> Result<Self> {
        use serde_json::Value::{Array, Null, String};
        let version = json.version.unwrap_or(VERSION);
        ensure!(version <= VERSION, Invalid, "version {version} is newer than this build reads ({VERSION})");
        let style = &json.schedule_style;
        let schedule_style = match (style.as_u64(), style.as_str()) {
            _ if style.is_null() => ScheduleStyle::ContextFirst,
            (Some(0), _) | (_, Some("context_first")) => ScheduleStyle::ContextFirst,
            (Some(1), _) | (_, Some("generation_first")) => ScheduleStyle::GenerationFirst,
            _ => return Err(error!(Invalid, "schedule_style must be 0 or 1, not {style}")),
        };
        // TensorRT-LLM's routers pass the endpoint both bare and as a list of one.
        let ctx_info_endpoint = match match json.ctx_info_endpoint {
            Array(mut list) if list.len() == 1 => list.remove(0),
            bare => bare,
        } {
            Null => None,
            String(endpoint) => Some(endpoint),
            other => return Err(error!(Invalid, "ctx_info_endpoint must be one host:port, not {other}")),
        };
        let Json { disagg_request_id, ctx_request_id, ctx_dp_rank, tag, .. } = json;
        let attempt = json.attempt.unwrap_or(0);
        let params = Self {
            disagg_request_id,
            ctx_request_id,
            ctx_dp_rank,
            ctx_info_endpoint,
            schedule_style,
            attempt,
            tag,
        };
        params.check().map(|()| params)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_survive_json() {
        let mut params =
            RequestParams::default().with_id(u64::MAX).with_tag("lora-7").generation_first().next_attempt();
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
    fn bad_parameters_are_refused_with_the_cause() {
        for (text, expected) in [
            (r#"{"version": 2}"#, "version 2 is newer"),
            (r#"{"ctx_info_endpoint": "a\nb:1"}"#, "is not host:port"),
            (r#"{"ctx_info_endpoint": ["a:1", "b:2"]}"#, "must be one host:port"),
            (r#"{"schedule_style": 2}"#, "schedule_style must be"),
            (r#"{"disagg_request_id": -1}"#, "invalid value"),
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
