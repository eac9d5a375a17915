//! What users store, and what peers send. The settings and parameters in `golden/` are a release's, and never change.

use std::fmt::Write;
use std::ops::ControlFlow;
use std::time::Duration;

use disagg_core::agreement::{Subject, Vote};
use disagg_core::cache::Blocks;
use disagg_core::planner::{Area, Plan, Routing, Side, Wanted, checksum, walk};
use disagg_core::topology::RankId;
use disagg_core::wire::channel::{Capabilities, Handshake, Party, Preamble, Randomness, Role};
use disagg_core::wire::{self, Greeting, Hello, LinkOffer, LinkStep, Message, ToSender};
use disagg_testkit::golden::messages;
use disagg_transceiver::{Error, ErrorKind, RequestId, RequestParams, Secrets, Settings};

const WIRE: &str = include_str!("../golden/wire-v2.json");
const GREETINGS: &str = include_str!("../golden/greetings-v2.json");

#[test]
fn request_parameters_are_read_and_written_as_before() {
    let text = include_str!("../golden/params-v1.json");
    let mut expected = RequestParams::default().with_id(7);
    expected.ctx_request_id = Some(RequestId(8));
    expected.ctx_dp_rank = Some(2);
    expected.ctx_info_endpoint = Some("10.0.0.7:7400".into());
    let expected = expected.with_tag("lora-1").generation_first().next_attempt();
    assert_eq!(RequestParams::from_json(text).as_ref(), Ok(&expected));
    assert_eq!(expected.to_json(), text.trim());
}

#[test]
fn every_setting_keeps_its_key_and_meaning() {
    let ms = Duration::from_millis;
    let expected = Settings::default()
        .bind([10, 0, 0, 7].into())
        .advertise(Some("prefill-0.example".into()))
        .ports(7400..=7499)
        .secrets(Secrets::new(["0123456789abcdef-new", "0123456789abcdef-old"]).unwrap())
        .secrets_file(Some("/etc/disagg/secret".into()))
        .allow_unauthenticated(true)
        .checksums(true)
        .transports(vec!["ucx".into(), "tcp".into()])
        .strict(true)
        .ucx_library(Some("libucp.so".into()))
        .nccl_library(Some("libnccl.so".into()))
        .nccl_communicators(3)
        .efa_library(Some("libfabric.so".into()))
        .efa_provider(Some("tcp".into()))
        .force_staging(true)
        .overlap(false)
        .lease(ms(1))
        .transfer_timeout(ms(2))
        .peer_timeout(ms(3))
        .idle_timeout(ms(4))
        .stuck_after(ms(5))
        .connect_timeout(ms(6))
        .group_timeout(ms(7))
        .status_wait(ms(8))
        .shutdown_timeout(ms(9))
        .aux_slots(10)
        .copy_threads(Some(11))
        .max_sms(Some(12))
        .spin(Some(ms(13)))
        .streams(Some(14))
        .chunk_bytes(4096)
        .with("allowed_endpoints", "10.0.0.0/8:7400-7499,*.example");
    assert_eq!(Settings::from_toml(include_str!("../golden/settings-v1.toml")).unwrap(), expected.unwrap());
}

#[test]
fn a_connection_opens_as_before() {
    assert_eq!(Preamble::OURS.agree(*b"disagg\r\n\x02\x00\x02\x00"), Ok(2));
    messages::<Hello>(WIRE, "hello");
    messages::<LinkOffer>(WIRE, "link_offer");
    messages::<LinkStep>(WIRE, "link_step");
}

/// Each line has what one end sends in one turn. The last two end in a sealed frame.
#[test]
fn a_handshake_and_its_first_frames_are_as_before() {
    let mut ends = [(Role::Dialler, 1), (Role::Listener, 2)].map(|(role, byte)| {
        let party = Party::new(role, "10.0.0.7:7400", Secrets::new(["0123456789abcdef"]).unwrap(), true);
        let party = Party { versions: Preamble(2..=2), capabilities: Capabilities::MAILBOX, ..party };
        Handshake::new(party, Randomness { challenge: [byte; 32], ephemeral_keys: [[byte + 2; 32]; 2] })
    });
    let mut found = String::new();
    for turn in [0, 1, 0, 1, 0] {
        let mut sent = Vec::new();
        if let Some(mut channel) = ends[turn].advance(&mut sent).unwrap() {
            channel.writer.write(&Message::Credit(3), &mut sent).unwrap();
        }
        ends[1 - turn].tail().extend(&sent);
        found.extend(sent.iter().map(|byte| format!("{byte:02x}")));
        found.push('\n');
    }
    assert_eq!(found, include_str!("../golden/channel-v2.txt"));
}

#[test]
fn messages_are_read_and_written_as_before() {
    let Message::ToSender(_, ToSender::Claim(claim)) = &messages(WIRE, "message")[0] else {
        panic!("no claim")
    };
    assert_eq!(claim.grant.as_ref().unwrap().blocks[..], [[None, Some(5), Some(257)]]);
    assert!(messages::<Error>(WIRE, "error").iter().all(|error| error.kind() != ErrorKind::Other));
    messages::<Subject>(WIRE, "subject");
    messages::<Vote>(WIRE, "vote");
    let mut frame = Vec::new();
    wire::encode(&Message::Credit(3), &mut frame).unwrap();
    assert_eq!(frame, b"\x09\0\0\0\x81\xa6credit\x03");
    assert_eq!(checksum(b"two rows of 11 bytes!!", 11), 0xcdf5ac25);
}

/// Both ends derive these, and would place bytes wrongly if they differed.
#[test]
fn the_routing_and_the_packed_order_are_as_before() {
    let [context, generation] = ["context", "generation"].map(|side| messages::<Greeting>(GREETINGS, side));
    let groups = [&context, &generation].map(|side| side[0].roster.group(0));
    let routing = Routing::new(context[0].cache.model(), &groups[0], &groups[1]).unwrap();
    let mut found = String::new();
    for (from, to) in context.iter().flat_map(|from| generation.iter().map(move |to| (from, to))) {
        let Some(pair) = routing.pair(from.rank, to.rank) else { continue };
        let plan = Plan::new(pair, &from.cache, &to.cache, ["", ""]).unwrap();
        let groups = from.cache.table().groups.iter();
        let blocks = Blocks::from_iter(
            groups.map(|group| Vec::from_iter([2, 1, 0].map(|id| Some(id % group.blocks)))),
        );
        let view = plan.source(Wanted::all(5), &Area::ALL, &blocks).unwrap();
        let RankId(from) = from.rank;
        let RankId(to) = to.rank;
        write!(found, "{from} to {to}{}:", if pair.aux { ", with the aux" } else { "" }).unwrap();
        let _ = walk(Side::Pages(&view), Side::Packed, 0..view.len(), |run| {
            write!(found, " {}@{}+{}", run.from.region, run.from.offset, run.len).unwrap();
            ControlFlow::Continue(())
        });
        found.push('\n');
    }
    assert_eq!(found, include_str!("../golden/packed-order-v2.txt"));
}
