//! `disagg doctor --peer`: whether this host can receive from a context instance that is running elsewhere.

use std::sync::Arc;

use disagg_transceiver::{
    DType, Description, Device, KvCache, KvCacheManager, Model, RequestParams, Result, Settings, Transceiver,
};

use crate::{failed, links, output};

/// Links to each of its ranks as a generation rank of its own model would. A link's trial crosses the fabric, and no
/// request is touched.
pub fn examine(endpoint: &str, flags: &links::Flags, json: bool) -> Result<()> {
    let settings = flags.settings()?.ignore_environment();
    let device = if flags.on_gpu()? { Device::Cuda(0) } else { Device::Host };
    let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(failed)?;
    let any_model = Model::attention(1, 1, 8, DType::Bf16)?;
    let any_cache = KvCacheManager::builder(&any_model).capacity_tokens(1).build()?;
    let asking = start(&any_cache, &settings.clone().transports(vec!["tcp".into()]))?;
    let theirs = runtime.block_on(asking.caches_at(endpoint)).map_err(|error| error.context(endpoint))?;
    asking.shutdown();

    let receiver = start(&cache_that_suits(&theirs, device)?, &settings)?;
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
        let encryption = if link.encrypted { "encrypted" } else { "not encrypted" };
        lines.push(format!("{} works: {}, {}, {encryption}", peer.name, link.transport, super::way(link)));
        lines.extend(link.fallback.as_ref().map(|reason| format!("    fallback: {reason}")));
    }
    output::print(&lines.join("\n"))
}

/// A cache of one block that agrees with `theirs` in all that is never converted: the model, the scales, and opaque blocks.
fn cache_that_suits(theirs: &[Arc<Description>], device: Device) -> Result<KvCache> {
    let model = theirs[0].model();
    let mut builder = KvCacheManager::builder(model).device(device).capacity_tokens(1);
    let mut held = theirs.iter().flat_map(|cache| cache.held());
    if let Some((_, placement, group)) =
        held.find(|(_, placement, group)| placement.opaque && group.block_tokens > 1)
    {
        builder = builder
            .block_tokens(placement.strides.sub_block.map_or(group.block_tokens, |(tokens, _)| tokens));
    }
    let plain = builder.build()?;
    let mut table = plain.description().table().clone();
    for ours in &mut table.placements {
        if let Some(placement) = theirs.iter().find_map(|cache| cache.placement(ours.layer, &ours.role)) {
            ours.opaque = placement.opaque;
            ours.scale = placement.scale;
        }
    }
    KvCache::new(model, plain.description().holding().clone(), table, plain.regions().to_vec())
}

fn start(cache: &KvCache, settings: &Settings) -> Result<Transceiver> {
    // It only dials, so it needs no address that a peer could reach, and none of a running server's ports.
    let Settings { bind, ports, .. } = Settings::default();
    let settings = settings.clone().bind(bind).ports(ports).advertise(None);
    Transceiver::builder(cache).settings(settings).start_blocking()
}
