//! `disagg doctor --peer`: whether this host can receive from a context instance that is running elsewhere.

use disagg_transceiver::{
    DType, Device, KvCacheManager, Model, RequestParams, Result, Settings, Transceiver,
};

use crate::{failed, links, output};

/// Links to each of its ranks as a generation rank of its own model would. A link's trial crosses the fabric, and no
/// request is touched.
pub fn examine(endpoint: &str, flags: &links::Flags, json: bool) -> Result<()> {
    let settings = flags.settings()?.ignore_environment();
    let device = if flags.on_gpu()? { Device::Cuda(0) } else { Device::Host };
    let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(failed)?;
    let asking = start(
        &Model::attention(1, 1, 8, DType::Bf16)?,
        Device::Host,
        &settings.clone().transports(vec!["tcp".into()]),
    )?;
    let model = runtime.block_on(asking.model_at(endpoint)).map_err(|error| error.context(endpoint))?;
    asking.shutdown();

    let receiver = start(&model, device, &settings)?;
    let mut params = RequestParams::default();
    params.ctx_info_endpoint = Some(endpoint.into());
    runtime.block_on(receiver.connect(&params))?;
    let peers = receiver.peers();
    receiver.shutdown();
    if json {
        return output::print_json(&serde_json::json!({ "peers": peers }));
    }
    let mut lines = Vec::new();
    for peer in peers {
        let Some(link) = &peer.link else { continue };
        lines.push(format!("{} works: {}, {}", peer.name, link.transport, super::way(link)));
        lines.extend(link.fallback.as_ref().map(|reason| format!("    fallback: {reason}")));
    }
    output::print(&lines.join("\n"))
}

fn start(model: &Model, device: Device, settings: &Settings) -> Result<Transceiver> {
    let cache = KvCacheManager::builder(model).device(device).capacity_tokens(1).build()?;
    // It only dials, so it needs no address that a peer could reach, and none of a running server's ports.
    let Settings { bind, ports, .. } = Settings::default();
    let settings = settings.clone().bind(bind).ports(ports).advertise(None);
    Transceiver::builder(&cache).settings(settings).start_blocking()
}
