//! TLS in front of a fake, under a certificate authority made on the spot.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use spotrunner_sandbox::Server;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, rustls};

/// Gives the front's URL and the authority's certificate. The front ends with the server.
pub fn front(server: &Server) -> (String, String) {
    let behind = server.address();
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "Test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([behind.ip().to_string()]).unwrap().signed_by(&key, &authority).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));

    let listener = server.runtime().block_on(TcpListener::bind((behind.ip(), 0))).unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    server.runtime().spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let handshake = acceptor.accept(client);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(behind).await?).await
            });
        }
    });
    (url, authority.pem())
}
