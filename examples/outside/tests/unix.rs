//! Checks the transport alone, and under two transceivers.

use std::sync::Arc;

use disagg_testkit::conformance::{self, Allocator};
use disagg_transceiver::*;
use outside::Unix;

#[test]
fn it_conforms() {
    let facts = conformance::run(Arc::new(Unix), Allocator::Heap);
    assert_eq!((facts.direct, facts.staged), (None, Path::Staged));
}

#[test]
fn it_carries_a_request() -> Result<()> {
    let model = Model::attention(1, 8, 128, DType::Bf16)?;
    let builder = KvCacheManager::builder(&model).capacity_tokens(4096);
    let prefill = builder.clone().build()?;
    let decode = builder.layout(Layout::V2Nhd).block_tokens(24).build()?;
    let context = Transceiver::builder(&prefill).transport(Arc::new(Unix)).start_blocking()?;
    let generation = Transceiver::builder(&decode).transport(Arc::new(Unix)).start_blocking()?;

    // Several chunks' worth.
    let tokens = 3000;
    let bytes = |period| (0..tokens * 8 * 128 * 2).map(|at| (at % period) as u8).collect::<Vec<_>>();
    let buffers = [(Role::KEY, bytes(251)), (Role::VALUE, bytes(241))];
    let pages = prefill.allocate(tokens)?;
    for (role, bytes) in &buffers {
        prefill.write(&pages, 0, role, 0, bytes)?;
    }
    let tx = context.send(&context.params().with_id(1), &pages)?;
    tx.send(KvSlice::all())?;
    tx.finish(Aux::first_token(42));
    let received = generation.receive(tx.params(), decode.allocate(tokens)?)?.wait()?;

    for (role, bytes) in &buffers {
        assert!(decode.read(&received.pages, 0, role, 0..tokens)? == *bytes, "{role} differs");
    }
    assert_eq!(generation.peers()[0].link.as_ref().unwrap().transport, "unix");
    tx.wait()
}
