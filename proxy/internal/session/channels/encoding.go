package channels

import (
	"bytes"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/japanese"
	"golang.org/x/text/encoding/korean"
	"golang.org/x/text/encoding/simplifiedchinese"
	"golang.org/x/text/encoding/traditionalchinese"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/wire"
)

// encodings has the encodings of Postgres, by its names, that can be converted here.
var encodings = map[string]encoding.Encoding{
	"UTF8":   encoding.Nop,
	"LATIN1": charmap.ISO8859_1, "LATIN2": charmap.ISO8859_2, "LATIN3": charmap.ISO8859_3, "LATIN4": charmap.ISO8859_4,
	"LATIN5": charmap.ISO8859_9, "LATIN6": charmap.ISO8859_10, "LATIN7": charmap.ISO8859_13, "LATIN8": charmap.ISO8859_14,
	"LATIN9": charmap.ISO8859_15, "LATIN10": charmap.ISO8859_16,
	"ISO_8859_5": charmap.ISO8859_5, "ISO_8859_6": charmap.ISO8859_6, "ISO_8859_7": charmap.ISO8859_7, "ISO_8859_8": charmap.ISO8859_8,
	"WIN866": charmap.CodePage866, "WIN874": charmap.Windows874, "KOI8R": charmap.KOI8R, "KOI8U": charmap.KOI8U,
	"WIN1250": charmap.Windows1250, "WIN1251": charmap.Windows1251, "WIN1252": charmap.Windows1252, "WIN1253": charmap.Windows1253,
	"WIN1254": charmap.Windows1254, "WIN1255": charmap.Windows1255, "WIN1256": charmap.Windows1256, "WIN1257": charmap.Windows1257,
	"WIN1258": charmap.Windows1258,
	"EUC_JP":  japanese.EUCJP, "SJIS": japanese.ShiftJIS, "EUC_KR": korean.EUCKR, "UHC": korean.EUCKR,
	"EUC_CN": simplifiedchinese.GBK, "GBK": simplifiedchinese.GBK, "GB18030": simplifiedchinese.GB18030, "BIG5": traditionalchinese.Big5,
}

// Encodings are those of the server and of a client.
type Encodings struct{ Server, Client string }

// Same reports whether Postgres leaves text as it is, in either direction, and can read it.
func (c Encodings) Same(text string) bool {
	return pgtext.IsASCII(text) || c.Client == "UTF8" && c.Server == "UTF8" && utf8.ValidString(text)
}

func (c Encodings) needed() bool {
	return c.Server != c.Client && c.Server != "SQL_ASCII" && c.Client != "SQL_ASCII"
}

func (c Encodings) convert(text []byte) (converted []byte, ok bool) {
	if !c.needed() || pgtext.IsASCII(text) {
		return text, true
	}
	from, to := encodings[c.Server], encodings[c.Client]
	if from == nil || to == nil {
		return nil, false
	}
	decoded, err := from.NewDecoder().Bytes(text)
	if err != nil || c.Server != "UTF8" && bytes.ContainsRune(decoded, utf8.RuneError) {
		return nil, false
	}
	converted, err = to.NewEncoder().Bytes(decoded)
	return converted, err == nil
}

// translate puts the notifications from start on into the client's encoding. One that has no
// equivalent there is lost; if stop is set, so are those behind it.
func (c Encodings) translate(data []byte, start int, stop bool) (out []byte, loss error) {
	if !c.needed() {
		return data, nil
	}
	out = data[:start]
	for _, frame := range split(bytes.Clone(data[start:])) {
		text, ok := c.convert(frame[wire.HeaderSize+senderSize:])
		if ok {
			out = wire.Append(out, 'A', string(frame[wire.HeaderSize:][:senderSize]), string(text))
			continue
		}
		loss = wire.Errorf("22P05", "a notification was lost: it has a character in encoding %q with no equivalent in encoding %q", c.Server, c.Client)
		if stop {
			break
		}
	}
	return out, loss
}
