package main

import (
	_ "embed"
	"html/template"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	"github.com/pgherald/pgherald/internal/token"
)

//go:embed dev_page.html
var devPageText string

var devPageTemplate = template.Must(template.New("page").Parse(devPageText))

// devPage shows a channel live, with a token for every channel. Only dev serves it.
type devPage struct{ *server }

func (p devPage) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Under another name, this could be a site that has pointed its name at loopback.
	host := (&url.URL{Host: r.Host}).Hostname()
	ip, err := netip.ParseAddr(host)
	if !p.dev || host != "localhost" && (err != nil || !ip.IsLoopback()) {
		http.NotFound(w, r)
		return
	}
	grant := token.Grant{Database: "postgres", Channels: []string{"*"}, Expires: time.Now().Add(24 * time.Hour)}
	signed, err := token.Sign(p.current.Load().tokenOptions(), grant)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	channel := r.URL.Query().Get("channel")
	if channel == "" {
		channel = "news"
	}
	w.Header().Set("Cache-Control", "no-store")
	_ = devPageTemplate.Execute(w, map[string]string{"Token": signed, "Channel": channel}) // It fails only if the browser has gone.
}
